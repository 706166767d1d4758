"""Times solvers whose loops are written in Python, on the default device."""

import argparse
import functools
import itertools
import time
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np

import gtrees

PROBLEMS = 8  # Each call takes the next, so trip counts vary.


class Solver(NamedTuple):
    """`start` and `advance` return a state, and whether to advance it again."""

    start: Callable[..., tuple[Any, Any]]
    advance: Callable[..., tuple[Any, Any]]
    problems: Sequence[tuple[Any, ...]]

    def in_python(self, wrap: Callable[..., Any] = lambda piece: piece) -> Callable[..., Any]:
        start, advance = wrap(self.start), wrap(self.advance)

        def solve(*problem: Any) -> Any:
            state, unfinished = start(*problem)
            while unfinished:
                state, unfinished = advance(state, *problem)
            return state[0]

        return solve

    def in_lax(self, *problem: Any) -> Any:
        start = self.start(*problem)
        state, _ = jax.lax.while_loop(lambda c: c[1], lambda c: self.advance(c[0], *problem), start)
        return state[0]


def draw(rng: np.random.Generator, *shape: int) -> jax.Array:
    return jnp.asarray(rng.normal(size=shape), jnp.float32)


def line_search(rng: np.random.Generator) -> Solver:
    """Halves a gradient step on a two-layer network until Armijo's condition holds."""

    def loss(weights: Any, x: Any, y: Any) -> Any:
        return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1] - y) ** 2)

    def attempt(size: Any, before: Any, gradient: Any, slope: Any, weights: Any, *data: Any) -> Any:
        moved = [w - size * g for w, g in zip(weights, gradient, strict=True)]
        is_too_long = loss(moved, *data) > before - 0.5 * size * slope
        return (moved, size, before, gradient, slope), is_too_long

    def start(*problem: Any) -> Any:
        before, gradient = jax.value_and_grad(loss)(*problem)
        slope = sum(jnp.vdot(g, g) for g in gradient)
        return attempt(jnp.float32(1), before, gradient, slope, *problem)

    def advance(state: Any, *problem: Any) -> Any:
        return attempt(state[1] / 2, *state[2:], *problem)

    problems = [
        ([draw(rng, 8, 32) / 3, draw(rng, 32, 1) / 6], draw(rng, 16, 8), draw(rng, 16, 1))
        for _ in range(PROBLEMS)
    ]
    return Solver(start, advance, problems)


def newton(residual: Any, step: Any, problems: Sequence[tuple[Any, ...]]) -> Solver:
    def check(x: Any, *problem: Any) -> Any:
        r = residual(x, *problem)
        return (x, r), jnp.abs(r).max() > 1e-4

    def advance(state: Any, *problem: Any) -> Any:
        return check(state[0] - step(*state, *problem), *problem)

    return Solver(lambda *problem: check(problem[0], *problem), advance, problems)


def kepler(rng: np.random.Generator) -> Solver:
    """Solves Kepler's equation for 64 orbits."""
    problems = [
        tuple(jnp.asarray(rng.uniform(0, top, 64), jnp.float32) for top in (np.pi, 0.9))
        for _ in range(PROBLEMS)
    ]
    return newton(
        lambda x, mean, e: x - e * jnp.sin(x) - mean,
        lambda x, r, mean, e: r / (1 - e * jnp.cos(x)),
        problems,
    )


def system(rng: np.random.Generator) -> Solver:
    """Solves 8 cubic equations with `jnp.linalg.solve`."""

    def residual(x: Any, b: Any, a: Any) -> Any:
        return (a * x).sum(1) + x**3 - b

    def step(x: Any, r: Any, *problem: Any) -> Any:
        return jnp.linalg.solve(jax.jacfwd(residual)(x, *problem), r)

    problems = [(2 * draw(rng, 8), 2 * jnp.eye(8) + draw(rng, 8, 8) / 5) for _ in range(PROBLEMS)]
    return newton(residual, step, problems)


SOLVERS = {"Line search": line_search, "Newton, Kepler": kepler, "Newton, 8 unknowns": system}


def as_loop(function: Callable[..., Any], problems: Sequence[tuple[Any, ...]]) -> harness.Loop:
    """Each call ends before the next starts, as the ones that read values must."""

    def loop(calls: int) -> None:
        for problem in itertools.islice(itertools.cycle(problems), calls):
            result = function(*problem)
            (result[-1] if type(result) is list else result).block_until_ready()

    return loop


def time_solvers(rounds: int) -> None:
    peers = ["eager", "split jax.jit", "lax.while_loop"]
    harness.print_header(["Solver", "Reads", "gtrees", *peers, *(f"{p} / gtrees" for p in peers)])
    for name, make in SOLVERS.items():
        solver = make(np.random.default_rng(0))
        functions = {
            "gtrees": gtrees.jit(solver.in_python()),
            "eager": solver.in_python(),
            "split jax.jit": solver.in_python(jax.jit),
            "lax.while_loop": jax.jit(solver.in_lax),
        }
        for problem in solver.problems:
            first, *others = (jax.tree.leaves(f(*problem))[0] for f in functions.values())
            for other in others:
                np.testing.assert_allclose(first, other, atol=1e-2)
        stats = functions["gtrees"].stats()
        reads = (stats.recordings + stats.replays + stats.fallbacks) / stats.calls
        loops = {key: as_loop(f, solver.problems) for key, f in functions.items()}
        times = harness.microseconds(loops, rounds)
        ratios = (f"{times[peer] / times['gtrees']:.2f}" for peer in peers)
        harness.print_row([name, f"{reads:.1f}", *map(harness.figure, times.values()), *ratios])


def time_past_the_limit(rounds: int) -> None:
    def normalize(x: Any) -> Any:
        return jnp.tanh(x) / float(jnp.sqrt(jnp.sum(x * x)))

    rng = np.random.default_rng(0)
    fast = gtrees.jit(normalize)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2 * gtrees.config.max_guard_values):
            fast(draw(rng, 64))
    problems = [(draw(rng, 64),) for _ in range(100)]
    loops = {"gtrees": as_loop(fast, problems), "eager": as_loop(normalize, problems)}
    times = harness.microseconds(loops, rounds)
    harness.print_header(["Past the limit", "gtrees", "eager", "gtrees / eager"])
    ratio = f"{times['gtrees'] / times['eager']:.2f}"
    harness.print_row(
        ["A float(x) that never repeats", *map(harness.figure, times.values()), ratio]
    )


def time_long_loops(lengths: Sequence[int]) -> None:
    def count(x: Any, trips: Any) -> Any:
        i = 0
        while i < trips:
            x, i = 0.5 * x + i, i + 1
        return x

    def per_trip(function: Any, trips: int) -> str:
        start = time.perf_counter()
        function(x, trips).block_until_ready()
        return harness.figure(1e6 * (time.perf_counter() - start) / trips)

    harness.print_header(
        ["Trips", "New trip count", "Known one", "Executables", "Python bytes a trip"]
    )
    x = jnp.zeros(4)
    for trips in lengths:
        timed, weighed = gtrees.jit(count), gtrees.jit(count)
        timed(x, 3), weighed(x, 3)
        times = [per_trip(timed, trips) for _ in range(2)]
        tracemalloc.start()
        weighed(x, trips)
        peak = tracemalloc.get_traced_memory()[1] // trips
        tracemalloc.stop()
        harness.print_row([f"{trips:,}", *times, str(timed.stats().compiles), f"{peak:,}"])


def descend(weights: list[Any], x: Any) -> tuple[list[Any], Any]:
    def loss(weights: list[Any]) -> Any:
        return jnp.mean(functools.reduce(lambda h, w: h + jnp.tanh(h @ w), weights, x) ** 2)

    value, gradient = jax.value_and_grad(loss)(weights)
    return [w - 1e-4 * g for w, g in zip(weights, gradient, strict=True)], value


def with_cond(weights: list[Any], x: Any) -> tuple[list[Any], Any]:
    moved, loss = descend(weights, x)
    return jax.lax.cond(jnp.isfinite(loss), lambda: moved, lambda: weights), loss


def with_fft(weights: list[Any], x: Any) -> tuple[list[Any], Any]:
    return descend(weights, jnp.abs(jnp.fft.fft(x, norm="ortho")))


def time_cuts(rounds: int) -> None:
    """Steps of 32 layers with one operation that is more than arithmetic."""

    def train(wrap: Any, step: Any) -> tuple[harness.Loop, list[Any]]:
        function, rng = wrap(step, donate_argnums=0), np.random.default_rng(0)
        x, state = draw(rng, 16, 16), [[draw(rng, 16, 16) / 16 for _ in range(32)], None]

        def loop(steps: int) -> None:
            for _ in range(steps):
                state[:] = function(state[0], x)
            state[0][-1].block_until_ready()

        loop(3)
        return loop, state

    harness.print_header(["Step with", "gtrees", "jax.jit", "jax.jit / gtrees"])
    for name, step in {"lax.cond": with_cond, "an FFT": with_fft}.items():
        (ours, got), (theirs, wanted) = train(gtrees.jit, step), train(jax.jit, step)
        np.testing.assert_allclose(got[1], wanted[1], rtol=1e-2)
        times = harness.microseconds({"gtrees": ours, "jax.jit": theirs}, rounds)
        ratio = f"{times['jax.jit'] / times['gtrees']:.2f}"
        harness.print_row([name, *map(harness.figure, times.values()), ratio])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--trips", type=int, nargs="*", default=[1_000, 10_000])
    options = parser.parse_args()
    # JAX's best setting for loops that wait for each result.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    time_solvers(options.rounds)
    print()
    time_past_the_limit(options.rounds)
    print()
    time_long_loops(options.trips)
    print()
    time_cuts(options.rounds)


if __name__ == "__main__":
    main()
