"""Programs that are built on `lax` control flow, solvers and FFTs, most of them from libraries.

usage: python examples/benchmarks/control.py [NAME...]   the programs; by default all of them
       python examples/benchmarks/control.py --scans     one scan at five lengths

It needs diffrax, optimistix and NumPyro. On a GPU it also times `jax.jit` with XLA's own
conditional graph nodes and concurrent scheduling ("Best options"), gtrees without generated kernels
("Graph"), and `jax.jit` on the CPU. Each function takes its previous result where the program has a
state, and the values are compared before anything is timed. The programs are compiled side by side,
and then timed one at a time. Each first call is the first of its process, as XLA remembers the
kernels that it has tuned.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
from control_programs import PROGRAMS, SCANS, SMALL_LOOPS

import gtrees

BEST_OPTIONS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE,CONDITIONAL,DYNAMIC_SLICE_FUSION"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


JITS = {
    "jax": jax.jit,
    "best": functools.partial(jax.jit, compiler_options=BEST_OPTIONS),
    "cpu": jax.jit,
    "graph": gtrees.jit,
    "gtrees": gtrees.jit,
}
TITLES = {
    "jax": "`jax.jit`",
    "best": "Best options",
    "cpu": "CPU",
    "graph": "Graph",
    "gtrees": "`gtrees.jit`",
}


class FirstCall(NamedTuple):
    seconds: float
    results: list[np.ndarray]


# Each process keeps its contenders here, between their first calls and their timing.
functions: dict[str, Any] = {}
loops: dict[str, harness.Loop] = {}


def set_up(way: str) -> str:
    """Makes the call that sets up the device, and returns its kind."""
    JITS[way](jnp.sin)(1.0)
    return jax.default_backend()


def first_call(name: str, way: str) -> FirstCall:
    if way == "graph":
        gtrees.config.kernels = "never"
    case = (PROGRAMS | SCANS)[name]()
    argument = jax.device_put(case.argument, jax.devices("cpu")[0] if way == "cpu" else None)
    functions[way] = JITS[way](case.function)
    loops[way] = functools.partial(run, functions[way], argument, case.has_state)
    began = time.perf_counter()
    results = jax.device_get(functions[way](argument))
    return FirstCall(time.perf_counter() - began, jax.tree.leaves(results))


def run(function: Callable[[Any], Any], argument: Any, has_state: bool, steps: int) -> None:
    for _ in range(steps):
        result = function(argument)
        argument = result if has_state else argument
    jax.block_until_ready(result)


def measure(rounds: int) -> dict[str, float]:
    return harness.microseconds(loops, rounds)


def how_it_ran() -> str:
    if functions["gtrees"].stats().fallbacks:
        return "plain"
    count = len(gtrees.explain(functions["gtrees"]).kernels)
    return f"{count} kernel{'s' * (count > 1)}" if count else "captured"


def compare(name: str, firsts: dict[str, FirstCall]) -> None:
    """A peer's time is shown even if its results differ."""
    agree = functools.partial(np.testing.assert_allclose, rtol=2e-2, atol=2e-2, err_msg=name)
    for way, first in firsts.items():
        try:
            jax.tree.map(agree, first.results, firsts["jax"].results)
        except AssertionError:
            if JITS[way] is gtrees.jit:
                raise
            print(f"Under {TITLES[way]}, {name} gives other results.", file=sys.stderr)


def prepare(
    theirs: dict[str, Executor], ours: dict[str, Executor]
) -> dict[str, dict[str, FirstCall]]:
    """The first calls that are compared come first, while nothing else compiles."""
    pools = {"jax": theirs, "gtrees": ours}
    starts = [each.submit(set_up, way) for way, pool in pools.items() for each in pool.values()]
    has_gpu = {each.result() for each in starts} == {"gpu"}
    firsts: dict[str, dict[str, FirstCall]] = {name: {} for name in ours}
    for ways in (["jax"], ["gtrees"], ["best", "cpu", "graph"] if has_gpu else []):
        calls = {
            (name, way): pools.get(way, theirs)[name].submit(first_call, name, way)
            for name in ours
            for way in ways
        }
        for (name, way), call in calls.items():
            firsts[name][way] = call.result()
    return firsts


def print_means(title: str, rows: Sequence[Sequence[float]]) -> None:
    best, default, first = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(
        f"Geometric means of {title}: {best:.2f}x the faster jax.jit, {default:.2f}x the default, "
        f"and first calls of {first:.2f}x its time."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--scans", action="store_true", help="time one scan at five lengths")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no program is named {', '.join(unknown)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share one GPU.
    names = SCANS if options.scans else options.names or PROGRAMS
    spawn = multiprocessing.get_context("spawn")
    theirs, ours = ({name: ProcessPoolExecutor(1, spawn) for name in names} for _ in range(2))
    firsts, ratios = prepare(theirs, ours), {}
    ways = [way for way in TITLES if all(way in each for each in firsts.values())]
    harness.print_header(["Program", *map(TITLES.get, ways), "Speed-up", "First call", "Ran as"])
    for name, first in firsts.items():
        compare(name, first)
        times = theirs[name].submit(measure, options.rounds).result()
        times |= ours[name].submit(measure, options.rounds).result()
        ratios[name] = (
            min(times["jax"], times.get("best", np.inf)) / times["gtrees"],
            times["jax"] / times["gtrees"],
            first["gtrees"].seconds / first["jax"].seconds,
        )
        cells = [f"`{name}`", *(harness.figure(times[way]) for way in ways)]
        cells += [f"{ratios[name][0]:.2f}x", f"{ratios[name][2]:.2f}"]
        harness.print_row([*cells, ours[name].submit(how_it_ran).result()])
    print()
    print_means("all", list(ratios.values()))
    if ratios.keys() > SMALL_LOOPS.keys():
        print_means("the first eleven", [ratios[name] for name in SMALL_LOOPS])


if __name__ == "__main__":
    main()
