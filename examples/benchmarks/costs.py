"""Measures the constants of gtrees' cost model on the default device, and prints them beside it.

Most are the difference between two loops that differ in one respect.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np

import gtrees
from gtrees._compile import costs

COUNT, TRIPS = 40, 5000
Measured = Iterator[tuple[str, float]]


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    def loop(calls: int) -> None:
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)

    return 1e-6 * harness.microseconds({"": loop}, rounds=3, seconds=0.03)[""]


def chain(x: Any, length: int = COUNT) -> Any:
    """Makes one kernel for each step, as the barrier keeps XLA from fusing them."""
    for _ in range(length):
        x = jax.lax.optimization_barrier(jnp.sin(x))
    return x


def separately(xs: list[Any]) -> list[Any]:
    return [jnp.sin(x) for x in xs]


def calls() -> Measured:
    x, xs = jnp.ones(4), [jnp.full(4, float(i)) for i in range(COUNT)]
    yield "launch", (launch := seconds(gtrees.jit(jnp.negative), x))
    yield "guard", seconds(gtrees.jit(lambda x: -x if x[0] > 0 else x), x) - 2 * launch
    yield "plain_call", (plain := seconds(jax.jit(jnp.negative), x))
    yield "plain_argument", (seconds(jax.jit(sum), xs) - plain) / COUNT
    many_results = jax.jit(lambda x: [x + i for i in range(COUNT)])
    yield "plain_result", (seconds(many_results, x) - plain) / COUNT
    yield "plain_equation", (seconds(jax.jit(chain), x) - plain) / COUNT
    size = 512 if jax.default_backend() == "cpu" else 4096
    matrix = jnp.ones((size, size))
    yield "operation", seconds(jax.jit(jnp.matmul), matrix, matrix) / (2 * size**3)


def conversions() -> Measured:
    xs = [jnp.full(4, float(i)) for i in range(COUNT)]
    read, plain = gtrees.jit(sum), jax.jit(separately)
    fresh = seconds(lambda: read(jax.block_until_ready(plain(xs))))
    known = seconds(lambda: (jax.block_until_ready(plain(xs)), read(xs)))
    yield "new_input", (fresh - known) / COUNT

    def crossing(arrays: list[Any]) -> float:
        make = gtrees.jit(separately)
        return (seconds(lambda: gtrees.to_jax(make(arrays))) - seconds(make, arrays)) / len(arrays)

    yield "crossing", (small := crossing(xs))
    large = jnp.ones(2**18)
    yield "crossing_byte", (crossing([large]) - small) / large.nbytes


def threads() -> Measured:
    def hand_off() -> None:
        thread = threading.Thread()
        thread.start()
        thread.join()

    yield "HAND_OFF", seconds(hand_off)
    # XLA gives a kernel to its workers once the buffers of a program are large enough.
    tiny, larger = jnp.ones(4), jnp.ones(256)
    yield "TO_WORKER", seconds(jax.jit(jnp.sin), larger) - seconds(jax.jit(jnp.sin), tiny)


def kernels() -> Measured:
    def of_one(function: Callable[..., Any], argument: Any, count: int, in_lanes: bool) -> float:
        costs.LANES_WORTH_IT = np.inf if in_lanes else 0
        return seconds(gtrees.jit(lambda x: function(x)), argument) / count

    def apart(xs: list[Any]) -> list[Any]:
        rows = xs
        for _ in range(COUNT):
            rows = [chain(row, 1) for row in rows]
        return rows

    # Arrays of different sizes are not fused into one kernel.
    xs, large = [jnp.ones(size) for size in (4, 40, 400, 4000)], jnp.ones(2**18)
    yield "KERNEL", (kernel := of_one(apart, xs, 4 * COUNT, in_lanes=False))
    waiting = of_one(chain, xs[0], COUNT, in_lanes=False)
    yield "KERNEL_WAIT", waiting - kernel
    yield "KERNEL_BYTE", (of_one(chain, large, COUNT, False) - waiting) / (2 * large.nbytes)
    yield "LAUNCH_IN_LANES", of_one(apart, xs, 4 * COUNT, in_lanes=True)

    def diamonds(x: Any) -> Any:
        for _ in range(COUNT):
            left, right = chain(x, 1), chain(jnp.tile(x, 10), 1)
            x = jax.lax.optimization_barrier(left + right[: len(x)])
        return x

    crossings = [of_one(diamonds, xs[0], 2 * COUNT, in_lanes) for in_lanes in (False, True)]
    yield "LANE_CROSSING", crossings[1] - crossings[0] + waiting / 2

    def looped(body: Callable[[Any], Any]) -> Callable[[Any], Any]:
        # The length is traced, so that the loop stays one.
        return lambda pair: jax.lax.fori_loop(0, pair[0], lambda _, x: body(x), pair[1])

    def scanned(body: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: jax.lax.fori_loop(0, TRIPS, lambda _, x: body(x), x)

    gtrees.config.kernels = "always"
    # Each trip is a chain of 20 sums and 20 products, which the GPU computes as 20 instructions.
    polynomial = scanned(lambda x: functools.reduce(lambda y, _: y * x + 0.1, range(20), x))
    yield "INSTRUCTION", of_one(polynomial, jnp.float32(0.1), 40 * TRIPS, False)
    gtrees.config.kernels = "never"
    yield "KERNEL_IN_TRIP", of_one(scanned(jnp.sin), xs[0], TRIPS, in_lanes=False)

    def per_collision(dtype: Any) -> float:
        add = functools.partial(jax.ops.segment_sum, num_segments=2)
        return seconds(jax.jit(add), jnp.ones(len(ids), dtype), ids) / len(ids)

    ids = jnp.zeros(1 << 15, int)
    yield "ATOMIC", per_collision(np.float32)
    yield "RETRIED_ATOMIC", per_collision(np.float16)
    # Sorting 1,024 numbers takes 55 rounds.
    yield "SORTING_ROUND", of_one(jnp.sort, jnp.ones(1024), 55, in_lanes=False)

    costs.trips_at_once = lambda trip: 1
    yield "TRIP", (trip := of_one(looped(jnp.sin), (COUNT, xs[0]), COUNT, in_lanes=False))
    in_body = of_one(looped(apart), (COUNT, xs), COUNT, in_lanes=True)
    yield "LAUNCH_IN_BODY", (in_body - trip) / (4 * COUNT)


def main() -> None:
    gtrees.config.capture = "always"
    device = jax.devices()[0]
    model = {**vars(costs), **costs.on(device)._asdict()}
    model["INSTRUCTION"] = costs.INSTRUCTION_CYCLES * costs.CYCLE
    harness.print_header(["Constant", "In the model", "Measured"])
    for part in (calls, conversions, threads if device.platform == "cpu" else kernels):
        for name, measured in part():
            harness.print_row([name, f"{1e6 * model[name]:.3g}", f"{1e6 * measured:.3g}"])


if __name__ == "__main__":
    main()
