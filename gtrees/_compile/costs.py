"""The cost model: about how many seconds things take, and what is worth doing as a result.

It only ever chooses between ways that are all correct. examples/benchmarks/costs.py measures the
same quantities on the machine at hand, and prints them beside these. Most are differences between
two timings, so expect them to agree only within a small factor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.types import Device


class Costs(NamedTuple):
    """What things take on one kind of device, in seconds."""

    launch: float
    """One replay, as the host sees it."""
    guard: float
    """Waiting for one value, to pick a path."""
    plain_call: float
    """A call of `jax.jit`. Each argument, result and equation adds one of the next three."""
    plain_argument: float
    plain_result: float
    plain_equation: float
    operation: float
    """One arithmetic operation of a large kernel."""
    new_input: float
    """Reading one of JAX's own arrays for the first time."""
    crossing: float
    """Passing an array between a plain piece and a captured one. Each byte adds the next."""
    crossing_byte: float

    def saving(self, inputs: int, outputs: int) -> float:
        """What one launch saves over a call of `jax.jit`."""
        return max(self.plain(inputs, outputs) - self.launch, 0)

    def plain(self, inputs: int, outputs: int, equations: int = 0) -> float:
        """The time of a call of `jax.jit` that is not arithmetic."""
        arrays = self.plain_argument * inputs + self.plain_result * outputs
        return self.plain_call + arrays + self.plain_equation * equations

    def is_worth_capturing(self, operations: int, saving: float) -> bool:
        return operations * self.operation <= _SHORT_STEP + saving / _SMALLEST_GAIN


GPU = Costs(
    launch=5e-6,
    guard=10e-6,
    plain_call=50e-6,
    plain_argument=1e-6,
    plain_result=3e-6,
    plain_equation=0.2e-6,
    operation=2.5e-15,
    new_input=1e-6,
    crossing=30e-6,
    crossing_byte=1e-12,
)
CPU = Costs(
    launch=6.4e-6,
    guard=0.1e-6,
    plain_call=5e-6,
    plain_argument=0.7e-6,
    plain_result=0.7e-6,
    plain_equation=0,
    operation=33e-12,
    new_input=2e-6,
    crossing=8e-6,
    crossing_byte=1e-10,
)

# A step with less arithmetic than this is always captured. A longer one is captured if a launch
# saves at least the next fraction of the rest.
_SHORT_STEP = 1e-3
_SMALLEST_GAIN = 0.1
TOO_MUCH_ARITHMETIC = "its arithmetic outweighs the cost of a call, so jax.jit is as fast"
# The estimates are rough, so pieces may cost at most this fraction of the whole under `jax.jit`.
PIECES_WORTH_IT = 0.8

# A kind of eager operation is hot once JAX has spent as long on it as a compile takes.
HOT_SECONDS = 20e-3
HOT_CALLS = 200
# One that needs fewer calls for that, such as `softmax`, consists of many primitives, and takes
# about this many times as long to trace, lower and compile.
_DEAR_COMPILES = 5
FEWEST_HOT_CALLS = 20
# A transformation outside `jit` is taken over after this many calls at the least. JAX takes about
# this much less time to transform an operation than XLA takes to compile it.
HOT_TRANSFORMATION_CALLS = 24
# Control flow is compiled by structure from the first call, so a proof saves only its trace.
HOT_CONTROL_FLOW_CALLS = 200
# Its compile is expected to take this many times the longest one that JAX has made for it.
_COMPILES_AGAIN = 2

# On a CPU: XLA gives a kernel to its workers, and gtrees gives a launch to another thread.
TO_WORKER = 6.6e-6
HAND_OFF = 16.5e-6
CPU_TRIP = 50e-9  # Going round a loop.
SLOW_ELEMENT = 200e-9  # Of a sort, a factorization or an iterative function.
UNKNOWN_WORK = 1e-3  # A `while` loop or a foreign call counts as this.
COPIED_BYTE = 1 / 20e9  # From or to the pool.

# Inside a CUDA graph, on an H100.
KERNEL = 0.65e-6
KERNEL_BYTE = 1 / 600e9
KERNEL_WAIT = 0.4e-6  # For the result of the kernel just ahead.
LANE_CROSSING = 1.0e-6
LAUNCH_IN_LANES = 0.8e-6  # For each kernel of a graph that is not one chain.
LAUNCH_IN_BODY = 0.3e-6  # The same in a loop or a branch, which the GPU launches by itself.
LANES_WORTH_IT = 0.95  # The largest fraction of the chain's time that lanes may take.

TRIP = 15e-6  # Going round a loop, with its test.

ATOMIC = 3e-9  # An update of an element that other threads update too.
RETRIED_ATOMIC = 0.6e-6  # The same where the GPU has no instruction for it, as for 16 bits.
SORTING_ROUND = 0.15e-6

KERNEL_IN_TRIP = 1.2e-6  # The least that a kernel in a loop takes, if it needs the one before.
FASTEST_BYTE = 1 / 2000e9  # To write a byte and read it again, in the largest kernels.

# Inside one kernel, on an H100.
CYCLE = 1 / 1.8e9
INSTRUCTION_CYCLES = 2  # For a warp that has its processor to itself.
OVERLAPPED_CYCLES = 0.8  # The same where several elements overlap, and their masks fold.
ISSUE_CYCLES = 0.4  # For each warp, on a processor that is busy.
SHARED_CYCLES = 40
GLOBAL_CYCLES = 300
GLOBAL_BYTE_CYCLES = 1 / 40
SHUFFLE_CYCLES = 25
BARRIER_CYCLES = 10  # For each doubling of the threads.
JUMP_CYCLES = 15
UNKNOWN_TRIPS = 16

_SIMPLE_FUNCTIONS = frozenset(
    """
    abs add and bitcast_convert ceil convert count_leading_zeros eq floor fma ge gt is_finite le lt
    maximum minimum multiply ne negate not or popcnt round_nearest_even rounded_product select
    shift_left shift_right_arithmetic shift_right_logical sign subtract xor
    """.split()  # noqa: SIM905
)
_INSTRUCTIONS = {"divide": 10, "exponential": 10, "power": 80, "rsqrt": 4, "sqrt": 10, "tanh": 16}
# The kernel's estimate is rough, and compiling it takes time that a short loop would not earn back.
_KERNEL_WORTH_IT = 0.65
_LEAST_SAVING_OF_A_KERNEL = 10e-6

_MOST_TRIPS_AT_ONCE = 16
_MOST_SCANNED_AT_ONCE = 8
_SHORTEST_LONG_SCAN = 32
_MOST_BYTES_COPIED = 64 << 20
_MOST_UNROLLED_OPERATIONS = 4096


def hot_marks() -> tuple[tuple[int, float], tuple[int, float]]:
    """Returns the two pairs of calls and seconds, either of which makes an eager operation hot."""
    return (FEWEST_HOT_CALLS, _DEAR_COMPILES * HOT_SECONDS), (HOT_CALLS, HOT_SECONDS)


def pays(seconds: float, longest_compile: float) -> bool:
    """Takes what JAX has spent on a transformation's calls, and says whether to take it over."""
    return seconds >= _COMPILES_AGAIN * longest_compile


def is_worth_selecting(branches: Sequence[float]) -> bool:
    """Takes the times of a `cond`'s branches on a GPU, and says whether to compute all of them.

    That saves a decision for each branch, and lets XLA fuse them with what is around them. At
    worst it wastes what one call of `jax.jit` costs.
    """
    return sum(branches) - min(branches) <= GPU.plain_call


def sorting(length: int, nbytes: int) -> float:
    """Returns a GPU's time to sort arrays along an axis of that length, in a bitonic network."""
    levels = max(length - 1, 0).bit_length()
    return levels * (levels + 1) / 2 * SORTING_ROUND + levels * nbytes * KERNEL_BYTE


def scattering(windows: int, elements: int, is_native: bool) -> float:
    """Returns a GPU's time for a scatter whose windows all land on the same place."""
    return max(windows - 1, 0) * (ATOMIC if is_native else RETRIED_ATOMIC) + elements * ATOMIC / 100


def trips_at_once(trip: float) -> int:
    """Takes the time of a trip on a GPU, for a loop whose length is not known.

    The trips after its last may waste what one call of `jax.jit` costs.
    """
    return min(1 + int(GPU.plain_call / max(trip, KERNEL)), _MOST_TRIPS_AT_ONCE)


def scanned_at_once(length: int, trip: float, nbytes: int) -> int:
    """The same for a `scan`. No trip is wasted, but each copy of the body has to be compiled.

    Unless the count divides the length, JAX copies the scan's `nbytes` of arrays, and each trip
    that is left over is another copy of the body.
    """
    if length < _SHORTEST_LONG_SCAN:
        return 1
    may_copy = nbytes <= _MOST_BYTES_COPIED
    for count in range(min(1 + int(TRIP / max(trip, KERNEL)), _MOST_SCANNED_AT_ONCE), 1, -1):
        left = length % count
        if not left or (may_copy and count + left <= _MOST_SCANNED_AT_ONCE):
            return count
    return 1


def is_unrolled(trips: int, operations: int) -> bool:
    """Whether a graph holds a copy of the body for each trip of a loop whose length is known.

    That saves the decisions, but a long graph is slow to build and to launch.
    """
    return trips <= 2 or trips * operations <= _MOST_UNROLLED_OPERATIONS


def instructions(function: str, dtype: np.dtype) -> int:
    """Returns about how many a GPU needs for one element of StableHLO's elementwise function."""
    count = 1 if function in _SIMPLE_FUNCTIONS else _INSTRUCTIONS.get(function, 30)
    return count * (2 if dtype.itemsize == 8 else 1) * (2 if dtype == np.float64 else 1)


def needs_tensor_cores(elements: int, terms: int) -> bool:
    """Returns whether a product is so large that a generated kernel has no chance against XLA's."""
    return terms >= 128 and elements * terms >= 1 << 24


def is_worth_a_kernel(in_kernel: float, in_graph: float) -> bool:
    return in_kernel <= min(_KERNEL_WORTH_IT * in_graph, in_graph - _LEAST_SAVING_OF_A_KERNEL)


def on(device: Device) -> Costs:
    return CPU if device.platform == "cpu" else GPU
