"""Loops settle: recordings stop, and memory stays near what is alive."""

import collections
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_replayed, assert_same, empty_pool, fresh, usage

import gtrees

MIB = 2**20
# One of each size class. Elsewhere a few bytes do, and pages dwarf them.
LARGE = (300_000, 60_000, 16)
SMALL = (700, 60, 16)

pytestmark = pytest.mark.filterwarnings("ignore:.*shapes, and compiles for each")


def first_state(sizes, seed=0):
    return [np.arange(size, dtype=np.uint32) + seed for size in sizes]


def loss_of(state):
    return sum(x[-1] for x in state) % 1000


def advance(state):
    return [x * 1664525 + 1 for x in state]


def train(state):
    return advance(state), loss_of(state)


def combine(state, other):
    return [x * 3 + y for x, y in zip(state, other, strict=True)]


# Each loop yields what it holds after every turn.


def plain_step(jit, state, donate=()):
    step = jit(advance, donate_argnums=donate)
    while True:
        state = step(state)
        yield state


def donated_step(jit, state):
    return plain_step(jit, state, donate=0)


def last_five(jit, state):
    step, kept = jit(advance), collections.deque([state], maxlen=5)
    while True:
        kept.append(step(kept[-1]))
        yield list(kept)


def best_so_far(jit, state):
    step, best, lowest = jit(train), None, 1000
    while True:
        state, loss = step(state)
        if int(loss) < lowest:
            best, lowest = state, int(loss)
        yield state, best


def evaluation_every_10(jit, state):
    step, evaluate = jit(advance), jit(loss_of)
    for i in itertools.count():
        state = step(state)
        if i % 10 == 0:
            score = evaluate(state)
        yield state, score


def grad_then_update(jit, state):
    grad, update = jit(advance), jit(combine)
    while True:
        state = update(state, grad(state))
        yield state


def accumulation(jit, state):
    grad, add, update = jit(advance), jit(combine), jit(combine)
    while True:
        total = grad(state)
        for _ in range(3):
            total = add(total, grad(state))
            yield state, total
        state = update(state, total)


def forward_and_backward(jit, state):
    forward, backward, update = jit(train), jit(advance), jit(combine, donate_argnums=0)
    while True:
        residuals, loss = forward(state)
        state = update(state, backward(residuals))
        yield state, loss


def abc_or_abd(jit, state):
    a, b, c, d = jit(advance), jit(advance), jit(combine), jit(lambda s, t: combine(t, s))
    rng = random.Random(0)
    while True:
        state = a(state)
        state = rng.choice([c, d])(state, b(state))
        yield state


def every_loss(jit, state):
    step, losses = jit(train), []
    while True:
        state, loss = step(state)
        losses.append(loss)
        yield state, losses


def twelve_shape_buckets(jit, state):
    step, rng = jit(lambda state, batch: [x * 3 + batch.sum() for x in state]), random.Random(0)
    while True:
        state = step(state, np.full(2 ** rng.randrange(12), rng.randrange(99), np.uint32))
        yield state


def every_state(jit, state):
    step, states = jit(advance), [state]
    while True:
        states.append(step(states[-1]))
        yield states


def eight_states_in_random_order(jit, state):
    step, rng = jit(advance), random.Random(0)
    states = [[x + k for x in state] for k in range(8)]
    while True:
        k = rng.randrange(8)
        states[k] = step(states[k])
        yield states


def kept_residuals(jit, state):
    forward, backward = jit(advance), jit(combine)
    while True:
        residuals = [state]
        for _ in range(20):
            residuals.append(forward(residuals[-1]))
            yield residuals
        while residuals:
            state = backward(state, residuals.pop())
            yield state, residuals


PURE_REPLAYS = [
    plain_step,
    donated_step,
    last_five,
    best_so_far,
    evaluation_every_10,
    grad_then_update,
    accumulation,
    forward_and_backward,
    abc_or_abd,
]
LOOPS = [
    *PURE_REPLAYS,
    every_loss,
    twelve_shape_buckets,
    every_state,
    eight_states_in_random_order,
    kept_residuals,
]


def start(loop, jit, sizes):
    return loop(lambda fun, **options: jit(fresh(fun), **options), first_state(sizes))


def take(turns, count):
    for _ in range(count - 1):
        next(turns)
    return next(turns)


@pytest.mark.parametrize("loop", LOOPS)
def test_loop_makes_no_recording_after_500_calls(loop):
    empty_pool()
    turns, begun, count = start(loop, gtrees.jit, SMALL), gtrees.stats(), 0
    while gtrees.stats().calls - begun.calls < 500:
        next(turns)
        count += 1
    settled = gtrees.stats()
    got = take(turns, 500)
    after = gtrees.stats()
    assert_same(got, take(start(loop, jax.jit, SMALL), count + 500))
    assert (after.recordings, after.fallbacks) == (settled.recordings, begun.fallbacks)
    assert after.replays - settled.replays == after.calls - settled.calls >= 500
    if loop in (plain_step, donated_step):
        assert (after.repoints, after.restores) == (settled.repoints, settled.restores)
    if loop is every_loss:
        assert after.repoints - settled.repoints <= 500


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.always_captures
def test_loop_reserves_little_more_than_is_alive(loop, monkeypatch):
    """A call's inputs are alive when its outputs are made, so that is when live bytes peak."""
    peak = 0

    def watched_jit(fun, **options):
        fast = gtrees.jit(fun, **options)

        def call(*args):
            nonlocal peak
            results = fast(*args)
            peak = max(peak, usage().live_bytes + usage().scratch_bytes)
            return results

        return call

    empty_pool()
    before = gtrees.stats()
    take(start(loop, watched_jit, LARGE), 30 if loop is every_state else 100)
    assert gtrees.stats().fallbacks == before.fallbacks
    assert MIB < peak <= usage().reserved_bytes <= 1.6 * peak + 22 * MIB


def test_100_000_kept_losses_add_no_work():
    gtrees.config.poison = False
    empty_pool()
    step = gtrees.jit(lambda n: (n + 1, 2 * n), donate_argnums=0)
    n, losses, nodes = jnp.int32(0), [], []
    for _ in range(100):
        for _ in range(1000):
            n, loss = step(n)
            losses.append(loss)
        nodes.append(usage().nodes)
    assert nodes[-1] == nodes[0] < 50
    assert step.stats().restores < 50
    assert step.stats().repoints < 101_000
    assert_replayed(step, max_recordings=4)
    assert [int(loss) for loss in losses[::37]] == list(range(0, 200_000, 74))


def test_loop_settles_again_after_keeping_20_states():
    empty_pool()
    step, states = gtrees.jit(fresh(advance)), [first_state(SMALL)]
    for _ in range(20):
        states.append(step(states[-1]))
    state = states[-1]
    for i in range(600):
        state = step(state)
        if i == 499:
            settled = step.stats()
    assert (step.stats().repoints, step.stats().restores) == (settled.repoints, settled.restores)
    assert_same(
        [states[20], state], [take(start(plain_step, jax.jit, SMALL), n) for n in (20, 620)]
    )
    assert_replayed(step)
