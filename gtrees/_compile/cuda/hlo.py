"""Decides from XLA's optimized program whether a CUDA graph can stand in for it."""

import enum
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..equations import KERNEL_CALL
from ..subgraph import Uncapturable

MARKER = "gtrees_marker"
MARK = "gtrees_region"


class Role(enum.IntEnum):
    """Where a mark stands; see regions.py. The numbers are those of `Mark::Role` in C++."""

    BEFORE_LOOP = 1
    BEFORE_BRANCH = 2
    INSIDE = 3


# A graph unrolls the loops that XLA makes itself. Every kernel takes time to record, and memory.
MAX_KERNELS = 100_000

# These queue the same kernels on every run, and keep no state outside their operands. Each is
# listed by name, as two calls of one family may differ in that.
_CAPTURABLE_CALLS = frozenset(
    {
        MARK,
        MARKER,
        "AllocateBuffer",
        "cu_threefry2x32_ffi",
        "__cublas$gemm",
        "__cublas$lt$matmul",
        "__cublas$lt$matmul$f8",
        "__cudnn$blockScaledDot",
        "__cudnn$convBackwardFilter",
        "__cudnn$convBackwardInput",
        "__cudnn$convBiasActivationForward",
        "__cudnn$convForward",
        "__cudnn$convForwardGraph",
        "__cudnn$convReorderFilter",
        "__cudnn$convReorderFilterAndBias",
        "__cudnn$fmhaScaleBiasSoftmax",
        "__cudnn$fmhaScaleBiasSoftmaxBackward",
        "__cudnn$fmhaSoftmax",
        "__cudnn$fmhaSoftmaxBackward",
        "__cudnn$fmhaSoftmaxBackwardF8",
        "__cudnn$fmhaSoftmaxF8",
        "__cudnn$norm",
    }
)
# The same holds for these, but data that changes under them may lead them out of their arrays.
_CALLS_THAT_TRUST_THEIR_DATA = frozenset(
    {
        KERNEL_CALL,
        "__cub$DeviceRadixSort",
        "__gpu$TopK",
        "__gpu$xla.gpu.triton",
        "xla.gpu.ext.cub_scan",
        "xla.gpu.ext.cub_sort_keys",
        "xla.gpu.ext.cub_sort_pairs",
    }
)
# It holds for these too, but they may allocate workspaces while they are captured.
_SOLVER_CALLS = frozenset(
    {
        "__cublas$triangularSolve",
        "cu_lu_pivots_to_permutation",
        "cusolver_geqrf_ffi",
        "cusolver_getrf_ffi",
        "cusolver_orgqr_ffi",
        "cusolver_ormqr_ffi",
        "cusolver_potrf_ffi",
    }
)
# XLA counts the runs of these on the host, and passes the count to the kernel as a number.
_DROPOUT_CALLS = frozenset(
    {
        "__cudnn$fmhaScaleBiasSoftmaxDropout",
        "__cudnn$fmhaScaleBiasSoftmaxDropoutBackward",
        "__cudnn$fmhaSoftmaxDropout",
        "__cudnn$fmhaSoftmaxDropoutBackward",
    }
)
_HOST_OPERATION = re.compile(
    r"[\]})] (conditional|while|cholesky|triangular-solve|infeed|outfeed|send|recv)\(.*"
)
_CALL = re.compile(r'custom_call_target="([^"]*)"')
_FFT = re.compile(r"[\]})] fft\(")
_MARK_ROLE = re.compile(rf'custom_call_target="{MARK}".*?\brole = (\d)')


class Needs(NamedTuple):
    """What it takes to capture a program."""

    marks: bool
    workspaces: bool
    rehearsal: bool
    """cuFFT makes its plans in the first run, which a capture would not allow."""


def check(text: str) -> Needs:
    """Raises `Uncapturable` unless every run queues the same kernels, and not too many.

    A conditional captures without an error, frozen on one branch. So this check comes first.
    """
    for match in _HOST_OPERATION.finditer(text):
        if match[1] != "while" or not _TRIPS.search(match[0]):
            raise Uncapturable(f"XLA compiled it to a `{match[1]}`, which needs the host")
    calls, roles = dict.fromkeys(_CALL.findall(text)), _MARK_ROLE.findall(text)
    if 2 * roles.count(str(Role.INSIDE)) != len(roles) or bool(roles) != (MARK in calls):
        raise Uncapturable("XLA has unrolled one of its loops")
    has_fft, has_solver = bool(_FFT.search(text)), not _SOLVER_CALLS.isdisjoint(calls)
    # A rehearsal runs on meaningless data, and beside replays that may share a solver's memory.
    if has_fft and (has_solver or not _CALLS_THAT_TRUST_THEIR_DATA.isdisjoint(calls)):
        raise Uncapturable("an FFT cannot be captured beside a solver, a long sort or Pallas")
    for target in calls:
        if target in _DROPOUT_CALLS:
            raise Uncapturable(
                "cuDNN's attention draws its dropout mask from a counter on the host, "
                "so a graph would repeat one mask"
            )
        if target not in _CAPTURABLE_CALLS | _CALLS_THAT_TRUST_THEIR_DATA | _SOLVER_CALLS:
            raise Uncapturable(f"the custom call `{target}` is not known to be safe to capture")
    if (count := count_kernels(text)) > MAX_KERNELS:
        raise Uncapturable(
            f"XLA compiled it to loops of {count:,} operations, too many to unroll into a graph"
        )
    return Needs(bool(roles), has_fft or has_solver, has_fft)


COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?: .*\n)*)", re.MULTILINE)
_CALLEE = re.compile(r"\b(?:body|to_apply|calls)=%([^ ,]+)")
_TRIPS = re.compile(r'"known_trip_count":\s*\{\s*(?:"n":\s*"?(\d+))?')
_WITHOUT_KERNEL = frozenset({"bitcast", "constant", "get-tuple-element", "parameter", "tuple"})


def count_kernels(text: str) -> int:
    """About how many kernels one run queues. A library's call counts as one."""
    counts: dict[str, int] = {}
    # A computation is printed after all that it calls.
    for is_entry, name, body in COMPUTATION.findall(text):
        counts[name] = sum(_kernels_of(line, counts) for line in body.splitlines())
        if is_entry:
            return counts[name]
    raise Uncapturable("XLA's text of it could not be read")


def _kernels_of(line: str, counts: Mapping[str, int]) -> int:
    instruction = _INSTRUCTION.match(line)
    if instruction is None or instruction[3] in _WITHOUT_KERNEL:
        return 0
    callee = _CALLEE.search(line)
    if callee is None or instruction[3] not in ("async-start", "call", "while"):
        return 1
    trips = _TRIPS.search(line)
    return counts[callee[1]] * (int(trips[1] or 0) if trips else 1)


def parameter_bytes(text: str) -> int:
    """The sizes of the program's parameters, added up."""
    _, _, signature = text.partition("\nENTRY ")
    return sum(_sizes(signature[: signature.index(" -> ")]))


class Kernel(NamedTuple):
    """The kernel of a fusion takes one pointer for each operand, then one for each result."""

    operand_sizes: list[int]
    result_sizes: list[int]


_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\(([^)]*)\)", re.MULTILINE)
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")
# Elements of less than a byte are packed. A size that is too large would swallow a neighbour.
_PACKED = re.compile(r"\b[suf][1-7](e\w+)?\[")


def kernels(text: str) -> dict[str, Kernel]:
    """By name. Fusions that share a kernel have the same shapes, so any of them describes it."""
    instructions = _INSTRUCTION.findall(text)
    shapes = {name: shape for name, shape, _, _ in instructions}
    found: dict[str, list[Kernel | None]] = {}
    for name, shape, opcode, operands in instructions:
        if opcode == "fusion":
            operand_shapes = " ".join(shapes[each] for each in re.findall(r"%([^ ,]+)", operands))
            is_packed = _PACKED.search(f"{operand_shapes} {shape}")
            kernel = None if is_packed else Kernel(_sizes(operand_shapes), _sizes(shape))
            found.setdefault(re.sub(r"\W", "_", name), []).append(kernel)
    return {
        name: kernel for name, (kernel, *namesakes) in found.items() if kernel and not namesakes
    }


def _sizes(shapes: str) -> list[int]:
    """In bytes."""
    return [
        math.prod(map(int, filter(None, dimensions.split(",")))) * (int(bits or 8) // 8)
        for bits, dimensions in _ARRAY.findall(shapes)
    ]
