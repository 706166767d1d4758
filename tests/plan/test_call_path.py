"""What a call costs, and what it may not skip."""

import collections
import gc
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_replayed, assert_same, both, python_frames, sample

import gtrees

Pair = collections.namedtuple("Pair", "w b")


def update(state, batch, scale=1.0, *, mode="sum"):
    w, b = state["pair"]
    return {"pair": Pair(w + scale * batch, b + 1), "rest": [state["rest"][0], None]}


@pytest.mark.parametrize("donate", [(), 0])
@pytest.mark.parametrize("put", [np.array, jnp.array])
def test_hit_runs_no_bytecode(put, donate):
    fast = gtrees.jit(update, static_argnames="mode", donate_argnums=donate)
    states = [{"pair": Pair(array(0, 4), array(1, 2)), "rest": [jax.random.key(0), None]}]
    frames = []
    for i in range(8):
        batch = jax.block_until_ready(put(sample(i, 4)))
        frames.append(
            python_frames(lambda: states.append(fast(states.pop(), batch, 0.5, mode="mean")))  # noqa: B023
        )
    assert "update" in frames[0]
    assert frames[2:] == [[]] * 6
    assert_same(states[0]["pair"].w, sample(0, 4) + 0.5 * sum(sample(i, 4) for i in range(8)))
    assert_replayed(fast)


def test_hits_leave_no_objects_behind():
    """jaxlib puts off freeing an object for each execution. Python's collector would hide that."""
    fast, x = gtrees.jit(lambda x: x + 1), array(0, 4)
    blocks = []
    gc.disable()
    try:
        for _ in range(2):
            for _ in range(3000):
                x = fast(x)
            blocks.append(sys.getallocatedblocks())
    finally:
        gc.enable()
    assert blocks[1] - blocks[0] < 300
    assert_replayed(fast)


def test_first_call_does_all_the_slow_work():
    compiles = []

    def listen(event, duration, **_):
        compiles.append(event == "/jax/core/compile/backend_compile_duration")

    fast, x = gtrees.jit(lambda x: jnp.cos(x) * 3), array(0, 4)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        x = fast(x)
        at_first = sum(compiles)
        kept = [x := fast(x) for _ in range(50)]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert sum(compiles) == at_first > 0
    assert (fast.stats().traces, fast.stats().compiles, fast.stats().captures) == (1, 1, 1)
    assert_same(kept[-1], 3 * np.cos(np.asarray(kept[-2])))


def branch(n, x):
    return jax.lax.cond(n % 2 == 0, jnp.sort, jnp.cumsum, x)


BRANCHING = {
    "cond": branch,
    "switch": lambda n, x: jax.lax.switch(n, [jnp.sort, jnp.cumsum, jnp.cos], x),
    "cond in jit": lambda n, x: jax.jit(branch)(n, x) + 1,
    "cond in checkpoint": jax.grad(lambda n, x: jax.checkpoint(branch)(n, x * x)[0], argnums=1),
    "cond in scan": lambda n, x: jax.lax.scan(
        lambda x, i: (branch(n + i, x), None), x, jnp.arange(3)
    )[0],
    "while_loop": lambda n, x: jax.lax.while_loop(
        lambda c: c[0] < n, lambda c: (c[0] + 1, 2 * c[1]), (0, x)
    ),
    "fori_loop": lambda n, x: jax.lax.fori_loop(0, n, lambda i, x: x + i + 1, x),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_control_flow_is_never_frozen(name):
    fast, plain = both(BRANCHING[name])
    for i, n in enumerate([0, 0, 1, 2, 1, 0, 3]):
        assert_same(fast(n, sample(i, 5)), plain(n, sample(i, 5)))
    assert fast.stats().traces == 1
    assert_replayed(fast)
