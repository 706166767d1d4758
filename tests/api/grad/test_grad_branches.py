"""Reverse mode through Python's `if` and `while`."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_same, is_pooled, sample
from counts import Counts
from transforming import way_of

import gtrees


def relax(w, x, until):
    t = 0
    while t < until:
        x = x + 0.1 * jnp.tanh(w * jax.nn.relu(x) * np.full(3, 0.5**t, np.float32) + t)
        t = t + 1
    return (x * x).sum()


def pull(f):
    return lambda *args: gtrees.vjp(f, *args)[1](1.0)[0]


WAYS = {
    "grad": gtrees.grad,
    "vjp": pull,
    "inside gtrees.jit": lambda f: gtrees.jit(lambda *args: gtrees.grad(f)(*args)),
    "jax.grad inside gtrees.jit": lambda f: gtrees.jit(jax.grad(f)),
    "of gtrees.jit": lambda f: gtrees.grad(gtrees.jit(f)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_new_trip_count_compiles_nothing(way):
    fast = WAYS[way](relax)
    calls = [(array(trips, 3), array(-trips % 99, 3), jnp.float32(trips)) for trips in (4, 3, 9, 6)]
    wanted = [jax.grad(relax)(*args) for args in calls]
    assert_same(fast(*calls[0]), wanted[0])
    with Counts() as new:
        assert_same([fast(*args) for args in calls[1:]], wanted[1:])
    assert (new.compiles, new.xla_compiles, new.fallbacks) == (0, 0, 0)
    with Counts() as known:
        assert_same([fast(*args) for args in calls], wanted)
    assert (known.traces, known.fallbacks) == (0, 0)
    # Each trip has a forward and a backward subgraph.
    assert 0 < known.launches - 2 * (4 + 3 + 9 + 6) <= 4 * len(calls)


def test_second_derivatives_of_a_loop():
    def fun(x):
        while x < 3:
            x = x + jnp.sin(x) ** 2 * 0.2 + 0.3
        return x * x

    fast = gtrees.grad(gtrees.grad(fun))
    inputs = (1.2, 0.1, -1.0)
    wanted = [jax.grad(jax.grad(fun))(jnp.asarray(x)) for x in inputs]
    assert_same(fast(inputs[0]), wanted[0], 1e-4)
    with Counts() as counts:
        assert_same([fast(x) for x in inputs[1:]], wanted[1:], 1e-4)
    assert (counts.traces, counts.compiles) == (2, 0)


def test_a_gradient_in_a_loop_that_reads_it():
    def descend(w, x):
        while jnp.abs(slope := gtrees.grad(relax)(w, x, 2.0 + 0 * x[0])).max() > 0.2:
            w = w - slope
        return w

    fast = gtrees.jit(descend)
    for scale in (1.0, 0.5, 1.0):
        args = jnp.zeros(3), scale * jnp.array([1.0, 0.5, 0.7])
        assert_same(fast(*args), descend(*args), 1e-4)
    assert (fast.stats().traces, fast.stats().fallbacks) == (2, 0)


def test_other_transformations_pass_the_marks():
    def fun(x):
        while x.sum() < 20:
            x = x * x + 1
        return x

    x = jnp.array([0.5, 0.25])
    ways = [
        jax.jacrev(fun),
        lambda x: jax.linearize(fun, x)[1](x),
        lambda x: jax.jit(jax.vjp(fun, x)[1])(x),
    ]
    for way in ways:
        assert_same(gtrees.jit(way)(x), way(x))
    _, pullback = gtrees.vjp(fun, x)
    assert_same(jax.jit(pullback)(x), jax.vjp(fun, x)[1](x))
    assert_same(jax.vmap(pullback)(jnp.eye(2))[0], jax.jacrev(fun)(x))


def test_a_value_that_is_only_read_adds_no_nan():
    def fun(x):
        size = jnp.linalg.norm(x)
        return (x + 1).sum() if size < 1 else size

    assert gtrees.grad(fun)(jnp.zeros(2)).tolist() == [1, 1]


def test_pullbacks_of_different_paths_in_any_order():
    calls = [(array(trips, 3), array(0, 3), jnp.asarray(float(trips))) for trips in (0, 3, 1)]
    made = [gtrees.vjp(relax, *args)[1] for args in calls]
    assert is_pooled(made)
    for index in (2, 0, 1, 1, 2):
        assert_same(made[index](index + 1.0), jax.vjp(relax, *calls[index])[1](index + 1.0))


@pytest.mark.filterwarnings("error")
def test_past_a_limit_its_python_runs_on_every_call():
    args, fast = (array(0, 3), array(1, 3), jnp.asarray(4.0)), gtrees.grad(relax)
    gtrees.config.max_subgraphs = 8
    for _ in range(3):
        way, got = way_of(lambda: fast(*args))
        assert_same(got, jax.grad(relax)(*args))
    assert way == "taped" and "it has 8 subgraphs" in str(gtrees.explain(fast))


def test_explain_shows_the_backward_pass():
    fast = gtrees.grad(relax)
    fast(array(0, 3), array(1, 3), jnp.float32(3))
    assert "(backward) `while t < until:`" in str(gtrees.explain(fast))


# ---- Generated programs

_EXPRESSIONS = [
    "jnp.tanh({0} * {1})",
    "jnp.sin({0}) + 0.5 * {1}",
    "jax.nn.softplus({0} - {1})",
    "jnp.roll({0}, 1) * jnp.cos({1}.sum())",
    "{0} / (1 + {1} ** 2)",
]


def _block(rng, depth):
    lines = []
    for _ in range(2):
        a, b, target = (rng.choice("xyw") for _ in range(3))
        kind = rng.choice(["if", "while"]) if depth else "assign"
        inner = [[f"    {line}" for line in _block(rng, depth - 1)] for _ in range(2 * bool(depth))]
        if kind == "if":
            lines += [f"if {a}[0] > {b}[1]:", *inner[0], "else:", *inner[1]]
        elif kind == "while":
            lines += [f"t = jnp.sin({a}[2])", "while t < 0.9:", *inner[0], "    t = t + 0.6"]
            target = target.replace("w", "x")
        lines.append(f"{target} = {rng.choice(_EXPRESSIONS).format(a, b)}")
    return lines


def generate(seed):
    body = [*_block(random.Random(seed), 1), "return (x * y + w).sum()"]
    names = {"jax": jax, "jnp": jnp}
    exec("def program(x, y, w):\n" + "".join(f"    {line}\n" for line in body), names)
    return names["program"]


@pytest.mark.parametrize("seed", range(3))
def test_generated_programs(seed):
    program, step = generate(seed), 1e-6
    fast = gtrees.value_and_grad(program, (0, 1, 2))
    with jax.enable_x64(True):
        for point in (0, 1, 0):
            args, direction = (sample(2 * point + i, 3, 3, dtype=np.float64) for i in (0, 1))
            value, gradient = fast(*args)
            wanted = jax.value_and_grad(program, (0, 1, 2))(*map(jnp.asarray, args))
            assert_same((value, gradient), wanted, 1e-11)
            ahead, behind = (program(*jnp.asarray(args + h * direction)) for h in (step, -step))
            slope = np.vdot(np.array(gradient), direction)
            assert slope == pytest.approx(float(ahead - behind) / (2 * step), rel=1e-6, abs=1e-8)
    assert fast.stats().fallbacks == 0
    assert fast.stats().traces <= 2 < fast.stats().replays
