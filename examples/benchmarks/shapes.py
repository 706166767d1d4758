"""What changing shapes costs: first and later calls, GPT-2's tokens, buckets, and bound weights.

usage: python examples/benchmarks/shapes.py [--only PART ...] [--torch]

It needs no network. The part `cycle` compiles 2,000 times, and runs only when it is named.
"""

import argparse
import contextlib
import gc
import logging
import os
import platform
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from harness import print_row

import gtrees

sys.path.append(str(Path(__file__).parent.parent))
import generate

MIB = 2**20
ON_GPU = jax.default_backend() == "gpu"
LATER_CALLS = 100
TOKENS = 100
PROMPT = [464, 46371, 28356, 4721, 262, 3420, 290]


def print_table(columns: Sequence[str]) -> None:
    print()
    print_row(columns)
    print_row(["---"] + ["--:"] * (len(columns) - 1))


@contextlib.contextmanager
def counting_compiles() -> Iterator[list[float]]:
    compiles: list[float] = []

    def listen(event: str, seconds: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compiles.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield compiles
    jax.monitoring.unregister_event_duration_listener(listen)


def start_afresh() -> None:
    gc.collect()
    gtrees.reset()


def reserved_mib() -> float:
    return gtrees.memory.stats()["reserved_bytes.all.current"] / MIB


def time_calls(jit: Any, workload: workloads.Workload, count: int) -> tuple[Any, list[float]]:
    """Milliseconds for each call of a new function, until its results are ready."""
    step = jit(lambda *args: workload.step(*args))
    state, fixed = jax.block_until_ready(jax.device_put((workload.state, workload.fixed)))
    times = []
    gc.collect()
    for _ in range(count):
        start = time.perf_counter()
        state, scalar = step(state, *fixed)
        (state if scalar is None else scalar).block_until_ready()
        times.append(1e3 * (time.perf_counter() - start))
    return step, times


def first_and_later_calls(options: argparse.Namespace) -> None:
    """XLA tunes a kernel once in a process, so an untimed compile comes before the contenders."""
    print_table(
        [
            "Milliseconds",
            "First call, jax.jit",
            "First call, gtrees",
            "1.25x + 20 ms",
            "Steady",
            "Slowest later call",
            "Steady + 0.5 ms + 15 µs a kernel",
        ]
    )
    for name in options.workloads:
        workload = (workloads.ON_GPU if ON_GPU else workloads.ON_CPU)[name]()
        time_calls(jax.jit, workload, 1)
        theirs, ours = [], []
        for _ in range(options.rounds):
            theirs.append(time_calls(jax.jit, workload, 1)[1][0])
            gtrees.reset()
            step, times = time_calls(gtrees.jit, workload, 1 + LATER_CALLS)
            ours.append(times)
        title = workload.title + (" (plain)" if step.stats().fallbacks else "")
        kernels = sum(map(int, re.findall(r"(\d+) kernels", str(gtrees.explain(step)))))
        # A stall of gtrees' making comes at the same call in every round, and noise does not.
        first, *later = np.min(ours, axis=0)
        steady = statistics.median(later)
        cells = [f"{x:,.0f}" for x in (min(theirs), first, 1.25 * min(theirs) + 20)]
        slowest = f"{max(later):.3f} (call {2 + int(np.argmax(later))})"
        allowed = f"{steady + 0.5 + 0.015 * kernels:.3f}"
        print_row([title, *cells, f"{steady:.3f}", slowest, allowed])


def tokens(options: argparse.Namespace) -> None:
    config = generate.Config(n_layer=generate.MODELS["distilbert/distilgpt2"])
    weights = generate.random_weights(config)
    on_device = jax.block_until_ready(jax.device_put(weights))
    makers: dict[str, Callable[[], Any]] = {
        "gtrees": lambda: generate.WithGtrees(config, on_device, 0.7),
        "jax": lambda: generate.WithJax(config, on_device, 0.7),
    }
    if options.torch:
        from torch_gpt2 import WithTorch

        makers["torch"] = lambda: WithTorch(config, weights, 0.7, (generate.SMALLEST_BUCKET, 128))
    print_table(
        [
            "distilgpt2, 3 x 100 tokens, milliseconds",
            "Pass 1 in all",
            "Median token of passes 2 and 3",
            "Slowest of pass 2",
            "Slowest of pass 3",
            "Slowest / median",
        ]
    )
    for make in makers.values():
        contender = make()
        passes = []
        for seed in range(generate.PASSES):
            gc.collect()
            passes.append(generate.generate(contender.tokens(PROMPT, seed), TOKENS, None)[1])
        first, second, third = passes
        median = statistics.median(second + third)
        slowest = [
            f"{max(each):.2f} (token {1 + int(np.argmax(each))})" for each in (second, third)
        ]
        is_plain = contender.name == "gtrees.jit" and contender.decode.stats().fallbacks
        name = contender.name + (" (plain)" if is_plain else "")
        ratio = f"{max(second + third) / median:.1f}x"
        print_row([name, f"{sum(first):,.0f}", f"{median:.2f}", *slowest, ratio])


def buckets(_: argparse.Namespace) -> None:
    # The largest bucket is 16 MiB, so that pages count for little.
    rows = np.arange(512 * 8192, dtype=np.float32).reshape(512, -1)
    on_device = jax.device_put(rows)
    sources: dict[str, Callable[[int], Any]] = {
        "NumPy inputs": lambda length: rows[:length],
        "Device inputs": lambda length: gtrees.trim(on_device, length),
    }

    def run(source: Callable[[int], Any], lengths: Sequence[int]) -> tuple[int, float]:
        start_afresh()
        f = gtrees.jit(lambda x: 2 * x + 1)
        with counting_compiles() as compiles:
            for each in lengths:
                padded, length = gtrees.pad_to_bucket(source(each))
                result = gtrees.trim(f(padded), length)
        np.testing.assert_array_equal(result, 2 * rows[:length] + 1)
        return len(compiles), reserved_mib()

    # Or a CPU would leave such large arrays to JAX.
    gtrees.config.capture = "always"
    lengths = np.random.default_rng(0).permutation(np.arange(1000) % 512 + 1).tolist()
    print_table(
        ["1,000 lengths from 1 to 512", "Compiles", "MiB reserved", "Largest alone", "Ratio"]
    )
    for name, source in sources.items():
        (compiles, together), (_, alone) = run(source, lengths), run(source, [512] * 8)
        print_row(
            [name, str(compiles), f"{together:.0f}", f"{alone:.0f}", f"{together / alone:.2f}x"]
        )
    gtrees.config.capture = "auto"


def host_microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """In short bursts, so that no call waits for room in the device's queue."""

    def burst(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        for _ in range(8):
            result = call()
        seconds = (time.perf_counter() - start) / 8
        result.block_until_ready()
        return seconds

    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            burst(call)  # The contender before it has emptied the processor's caches.
            times[name].append(burst(call))
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def bound_weights(options: argparse.Namespace) -> None:
    """Each function reads as many weights, spread evenly, so each launches the same kernels."""

    def model(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        return x + sum(weights[:: max(len(weights) // options.read, 1)])

    many = jax.block_until_ready(jax.device_put([np.full(4, i, np.float32) for i in range(10_000)]))
    x, calls = jnp.ones(4), {}
    for weights in (many[:10], many):
        ours, theirs = gtrees.jit(model), jax.jit(model)
        bound = ours.bind(weights)
        np.testing.assert_allclose(bound(x), theirs(weights, x), rtol=1e-4)
        calls["jax.jit", len(weights)] = lambda f=theirs, w=weights: f(w, x)
        calls["gtrees.jit", len(weights)] = lambda f=ours, w=weights: f(w, x)
        calls["gtrees.jit, bound", len(weights)] = lambda f=bound: f(x)
    times = host_microseconds(calls)
    title = f"Host microseconds a call that reads up to {options.read:,}"
    print_table([title, "10 weights", "10,000 weights", "Ratio"])
    for name in ("jax.jit", "gtrees.jit", "gtrees.jit, bound"):
        few, lots = times[name, 10], times[name, 10_000]
        print_row([name, f"{few:,.1f}", f"{lots:,.1f}", f"{lots / few:,.2f}x"])


class RecordingCount(logging.Handler):
    """Follows the log, to count the recordings that exist."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        evicted = re.search(r"evicted a signature and (\d+)", message)
        self.count += -int(evicted[1]) if evicted else "made a recording" in message


def cycle(options: argparse.Namespace) -> None:
    """The first cycle is also one of shapes that never repeat."""
    start_afresh()
    inputs = jax.device_put([np.ones(n + 1, np.float32) for n in range(options.shapes)])
    functions = [jax.jit(lambda x: x + 1), gtrees.jit(lambda x: x + 1)]
    logger, recordings = logging.getLogger("gtrees"), RecordingCount()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(recordings)
    columns = [
        "ms a call, jax.jit",
        "ms a call, gtrees",
        "Compiles",
        "Recordings",
        "MiB",
        "Warnings",
    ]
    print_table([f"{options.shapes:,} shapes in a cycle", *columns])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(1, 5):
            seconds = np.zeros(len(functions))
            for x in inputs:
                for index, f in enumerate(functions):
                    start = time.perf_counter()
                    result = f(x).block_until_ready()
                    seconds[index] += time.perf_counter() - start
                    assert np.asarray(result)[-1] == 2
            counts = functions[1].stats().compiles, recordings.count, reserved_mib(), len(caught)
            times = [f"{1e3 * each / len(inputs):.3f}" for each in seconds]
            print_row([f"Cycle {number}", *times, *(f"{count:,.0f}" for count in counts)])
    logger.removeHandler(recordings)
    logger.setLevel(logging.WARNING)


PARTS = {
    "calls": first_and_later_calls,
    "tokens": tokens,
    "buckets": buckets,
    "bind": bound_weights,
    "cycle": cycle,
}


def main() -> None:
    available = workloads.ON_GPU if ON_GPU else workloads.ON_CPU
    usual = ["gradient", "mlp"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS)[:-1])
    parser.add_argument("--torch", action="store_true", help="tokens: add torch.compile")
    parser.add_argument("--workloads", nargs="+", choices=available, default=usual, help="calls")
    parser.add_argument("--rounds", type=int, default=2, help="calls")
    parser.add_argument("--read", type=int, default=10, help="bind: how many weights a call reads")
    parser.add_argument("--shapes", type=int, default=1000, help="cycle")
    options = parser.parse_args()
    if min(options.rounds, options.read, options.shapes) < 1:
        parser.error("--rounds, --read and --shapes must be positive")

    jax.jit(jnp.negative)(1.0).block_until_ready()
    start = time.perf_counter()
    gtrees.jit(lambda x: -x)(1.0).block_until_ready()
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"jax {jax.__version__}, Python {platform.python_version()}. The process's first call of "
        f"gtrees, which starts the device, took {1e3 * (time.perf_counter() - start):.0f} ms."
    )
    for name in options.only:
        PARTS[name](options)


if __name__ == "__main__":
    main()
