"""The CUDA back end: captures XLA's executable in a CUDA graph that can be moved to any memory.

Compiling and capturing happen on a private client. Its streams are ours alone, so a capture cannot
swallow another thread's work. See ops/cuda/capture.h for the other half.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ... import _ops
from ..._base import internals
from ..._base.stats import Tally
from ..._base.types import Device
from .. import outline
from ..launcher import Capture, make_launcher
from ..subgraph import Input, Subgraph, Uncapturable, nbytes, shape_and_dtype, trace_unlogged
from . import frees, hlo, overlap, regions
from .runs import NO_LEAF, Runs

_HOST_SOLVERS = "cholesky_update eig eigh geqp3 hessenberg schur svd tridiagonal tridiagonal_solve"
REFUSED = {
    "ffi_call": "is not known to be safe to capture",
    **dict.fromkeys(_HOST_SOLVERS.split(), "is a solver that cannot be captured"),
}
# If a subgraph with these could not be captured, it is cut around them.
_SOLVERS = "cholesky geqrf householder_product lu ormqr qr triangular_solve"
DOUBTFUL = {
    "cond": "picks its branch on the host",
    "while": "decides on the host when to stop",
    **dict.fromkeys(["fft", *_SOLVERS.split()], "could not be captured"),
}

_XLA_OPTIONS = {
    # XLA's own CUDA graphs cannot be launched inside a capture.
    "xla_gpu_enable_command_buffer": "",
    # A kernel must bear the name of a fusion in this program, not in an earlier one.
    "xla_gpu_kernel_cache_file": "",
}
_MAX_COMPILES = 3
# CUDA forbids synchronizing a context while one of its streams captures, as the autotuner does.
_capture_lock = threading.RLock()
_private_devices: dict[int, Device] = {}
# Destroying a client whose stream has failed is not safe.
_failed_devices: list[Device] = []


def start(device: _ops.Device) -> None:
    """Raises `RuntimeError` if the driver is missing or too old."""
    _ops.cuda.load_driver()
    _register_handlers()
    reveal = jax.ffi.ffi_call("gtrees_reveal_stream", jax.ShapeDtypeStruct((2,), np.uint32))
    result = internals.jax_jit(reveal, out_shardings=internals.sharding_on(device.jax_device))()
    stream = int(np.asarray(result).view(np.uint64)[0])
    # Only an allocator that keeps a pool reuses its memory in the order of the stream.
    pooled = result.unsafe_buffer_pointer() if frees.are_pooled(device.jax_device) else 0
    _ops.cuda.start(device, stream, pooled)


@contextlib.contextmanager
def between_captures() -> Iterator[None]:
    """Waits for a capture that is under way, and keeps others from starting.

    Compile inside it, as XLA's autotuner synchronizes the GPU, which a capture forbids.
    """
    with _capture_lock:
        yield


@functools.cache
def _register_handlers() -> None:
    marker = {"initialize": _ops.cuda.begin_handler(), "execute": _ops.cuda.end_handler()}
    jax.ffi.register_ffi_target(hlo.MARKER, marker, platform="CUDA")
    jax.ffi.register_ffi_target(hlo.MARK, _ops.cuda.mark_handler(), platform="CUDA")
    jax.ffi.register_ffi_target(
        "gtrees_reveal_stream", _ops.cuda.reveal_stream_handler(), platform="CUDA"
    )


def check(subgraph: Subgraph) -> tuple[int, int]:
    """Returns how many inputs and outputs would be in the pool."""
    return len(subgraph.inputs), len(subgraph.outputs)


def compile(subgraph: Subgraph, device: _ops.Device, tally: Tally) -> Capture:
    with _capture_lock:
        try:
            try:
                return _compile(subgraph, device, tally)
            except RuntimeError:
                # Another thread may have spoilt the capture by synchronizing the GPU, or held it up
                # until it was cancelled. XLA reports that like any other failure.
                return _compile(subgraph, device, tally)
        except (_ops.cuda.Refused, RuntimeError, MemoryError) as error:
            raise Uncapturable(f"capturing it failed: {error}") from error


def _compile(subgraph: Subgraph, device: _ops.Device, tally: Tally) -> Capture:
    ordinal = internals.cuda_ordinal(device.jax_device)
    assert ordinal is not None
    if ordinal not in _private_devices:
        _private_devices[ordinal] = internals.make_private_cuda_device(ordinal)
    private = _private_devices[ordinal]
    compiled, text, parameters = _compile_with_marker(subgraph, private, tally)
    needs = hlo.check(text)
    executable = internals.BareExecutable(compiled, private)
    scratch_size = compiled.memory_analysis().temp_size_in_bytes
    try:
        runs = Runs(subgraph, executable, needs, device, private)
        captures, outputs = runs.capture_twice(parameters)
    except jax.errors.JaxRuntimeError as error:
        if not internals.Complaint.OUT_OF_MEMORY.is_in(error):
            _failed_devices.append(_private_devices.pop(ordinal))
        raise
    graph = _ops.cuda.CapturedGraph(
        device, captures[0], captures[1], scratch_size, needs.workspaces
    )
    sizes = [*(nbytes(each.aval) for each in (*subgraph.inputs, *outputs)), graph.scratch_size]
    footprints = graph.footprints()
    lanes = overlap.rearrange(footprints, hlo.kernels(text), sizes, len(subgraph.inputs))
    if lanes:
        graph.rearrange(*lanes)
    launcher = make_launcher(
        subgraph,
        device,
        subgraph.inputs,
        dict(enumerate(outputs)),
        executable=graph,
        scratch_size=graph.scratch_size,
        keep_alive=executable,
    )
    summary = _summary([each.name for each in footprints], lanes is not None, graph.scratch_size)
    parts = list(outline.of_control_flow(subgraph.live.jaxpr)) if needs.marks else []
    return Capture(launcher, summary, parts=parts)


def _summary(names: list[str], has_lanes: bool, scratch_size: int) -> str:
    kernels = sum(name not in overlap.BOUNDARIES for name in names)
    parts = [f"{kernels} kernels {'overlapped' if has_lanes else 'in a chain'}"]
    for name, one, many in (("<loop>", "loop", "loops"), ("<branch>", "branch", "branches")):
        if count := names.count(name):
            parts.append(f"{count} {one if count == 1 else many} on the GPU")
    return ", ".join([*parts, f"{scratch_size} bytes of scratch"])


def _parameters(subgraph: Subgraph) -> list[Input]:
    """The inputs, and a donated one without a leaf for each output that replaces no other.

    So XLA writes all results into dummies, and the driver need not allocate each of them.
    """
    fresh = (each.aval for each in subgraph.outputs if each.replaces is None and nbytes(each.aval))
    return [*subgraph.inputs, *(Input(NO_LEAF, aval, donated=True) for aval in fresh)]


def _compile_with_marker(
    subgraph: Subgraph, private: Device, tally: Tally
) -> tuple[Any, str, list[Input]]:
    """Returns the executable, its text and its parameters.

    Where a result is an unchanged input, XLA may give that input and a donated one the same
    buffer. Such a program reads the wrong values, and running it corrupts XLA's record of the
    result. It is compiled again without donation.
    """
    undonated = [each._replace(donated=False) for each in subgraph.inputs]
    for parameters in (_parameters(subgraph), undonated):
        compiled, text = _compile_with_regions(subgraph, parameters, private, tally)
        if compiled.memory_analysis().argument_size_in_bytes >= hlo.parameter_bytes(text):
            return compiled, text, parameters
    raise Uncapturable("XLA gives two of its arguments the same memory")


def _compile_with_regions(
    subgraph: Subgraph, parameters: list[Input], private: Device, tally: Tally
) -> tuple[Any, str]:
    """Returns the executable and its text.

    Marks keep XLA from removing a loop whose results turn out to be unused, and which might never
    end. Then it is compiled again, with that loop left as it was.
    """
    spared: set[int] = set()
    for _ in range(_MAX_COMPILES):
        lowered = _lower(subgraph, parameters, private)
        regions.mark(internals.module_of(lowered), spared)
        compiled = lowered.compile(dict(subgraph.target.compiler_options) | _XLA_OPTIONS)
        tally.add("compiles")
        if not (unused := hlo.unused_regions(text := compiled.as_text())):
            return compiled, text
        spared |= unused
    raise Uncapturable("it has many loops whose results are not used")


def _lower(subgraph: Subgraph, parameters: list[Input], private: Device) -> Any:
    def program(*arrays: Any) -> Any:
        # Without the barrier XLA fails to compile some bfloat16 matrix products.
        results = jax.lax.optimization_barrier(subgraph(*arrays[: len(subgraph.inputs)]))
        jax.ffi.ffi_call(hlo.MARKER, (), has_side_effect=True)(*results)
        return results

    sharding = internals.sharding_on(private)
    donated = [index for index, each in enumerate(parameters) if each.donated]
    jitted = internals.jax_jit(
        subgraph.named(program), donate_argnums=donated, keep_unused=True, out_shardings=sharding
    )
    return trace_unlogged(jitted, *(shape_and_dtype(x.aval, sharding) for x in parameters)).lower()
