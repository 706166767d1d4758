"""65,536 ODEs through Diffrax, beside a CUDA kernel of the same method that is written by hand.

usage: python examples/benchmarks/ode_floor.py

It needs a GPU. Both are launched in the same way. By default Diffrax checks that every solve has
succeeded, for which the host must wait. The kernel in ode_floor.cu checks nothing.
"""

import functools
from pathlib import Path

import harness
import jax
import numpy as np
from control import run
from control_programs import odes, predators

import gtrees
from gtrees._kernel import launch
from gtrees._kernel.source import Source

COUNT, THREADS = 65_536, 64


def main() -> None:
    starts = jax.device_put(odes(COUNT).argument)
    text, outputs = Path(__file__).with_suffix(".cu").read_text(), [(starts.shape, starts.dtype)]
    source = Source("solve", text, [0], outputs, False, COUNT // THREADS, THREADS, 0)
    key = launch.load(source, jax.devices()[0])
    functions = {
        "By hand": gtrees.jit(lambda starts: launch.call(key, [starts], outputs)[0]),
        "Diffrax, `throw=False`": gtrees.jit(jax.vmap(functools.partial(predators, throw=False))),
        "Diffrax": gtrees.jit(jax.vmap(predators)),
    }
    for each in functions.values():
        np.testing.assert_allclose(each(starts), functions["By hand"](starts), rtol=2e-3)
    loops = {name: functools.partial(run, each, starts, False) for name, each in functions.items()}
    times = harness.microseconds(loops)
    harness.print_header(["Solver", "Time", "Over the hand's"])
    for name, time in times.items():
        harness.print_row([name, harness.figure(time), f"{time / times['By hand']:.2f}x"])


if __name__ == "__main__":
    main()
