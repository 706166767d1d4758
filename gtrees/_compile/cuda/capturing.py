"""The third stage: from XLA's executable to a launcher. ops/cuda/capture.h has the other half."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ... import _ops
from ..._base import internals
from .. import outline
from ..launcher import Capture, make_launcher
from ..subgraph import Output, nbytes
from . import gate, hlo, overlap, private
from .compiling import Compiled
from .runs import Runs

_MAX_ATTEMPTS = 3


class _Caught(NamedTuple):
    """The graph of an executable, whose kernels last as long as that does."""

    executable: internals.BareExecutable
    graph: _ops.cuda.CapturedGraph
    outputs: list[Output]


def capture(compiled: Compiled, device: _ops.Device) -> Capture:
    """Raises `Uncapturable`, or the error of XLA or of the extension."""
    subgraph, needs = compiled.subgraph, hlo.check(compiled.text)
    executable, graph, outputs = _catch(compiled, needs, device)
    sizes = [*(nbytes(each.aval) for each in (*subgraph.inputs, *outputs)), graph.scratch_size]
    footprints = graph.footprints()
    lanes = overlap.rearrange(footprints, hlo.kernels(compiled.text), sizes, len(subgraph.inputs))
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


def _catch(compiled: Compiled, needs: hlo.Needs, device: _ops.Device) -> _Caught:
    """Repeats a capture that fails, with the same executable.

    Another thread may have spoilt it by synchronizing the GPU, or held it up until it was
    cancelled. XLA reports that like any other failure. A library may also have left an old address
    in the padding of a kernel's arguments, which is then refused as a stray pointer.
    """
    for _ in range(_MAX_ATTEMPTS - 1):
        with contextlib.suppress(RuntimeError, _ops.cuda.Refused):
            return _catch_once(compiled, needs, device)
    with _on_other_addresses(compiled, device):
        return _catch_once(compiled, needs, device)


@contextlib.contextmanager
def _on_other_addresses(compiled: Compiled, device: _ops.Device) -> Iterator[None]:
    """Occupies the memory that the driver would give to the results and the scratch once more.

    An old address then points into these arrays and passes for a constant. No kernel can truly use
    it, as XLA never sees them, so they may be freed once the graph is made.
    """
    sizes = [nbytes(each.aval) for each in compiled.subgraph.outputs]
    sizes.append(compiled.program.memory_analysis().temp_size_in_bytes)
    own = private.beside(device.jax_device)
    with gate.between_captures():
        arrays = [internals.put(np.zeros(size, np.uint8), own) for size in sizes * 2 if size]
    try:
        yield
    finally:
        with gate.between_captures():
            for array in arrays:
                array.delete()


def _catch_once(compiled: Compiled, needs: hlo.Needs, device: _ops.Device) -> _Caught:
    with gate.capturing():
        own = private.beside(device.jax_device)
        executable = internals.BareExecutable(compiled.program, own)
        runs = Runs(compiled.subgraph, executable, needs, device, own)
        try:
            (first, second), outputs = runs.capture_twice(compiled.parameters)
        except jax.errors.JaxRuntimeError as error:
            if not internals.Complaint.OUT_OF_MEMORY.is_in(error):
                private.retire(device.jax_device)
            raise
    scratch_size = compiled.program.memory_analysis().temp_size_in_bytes
    graph = _ops.cuda.CapturedGraph(device, first, second, scratch_size, needs.workspaces)
    return _Caught(executable, graph, outputs)


def _summary(names: list[str], has_lanes: bool, scratch_size: int) -> str:
    kernels = sum(name not in overlap.BOUNDARIES for name in names)
    parts = [f"{kernels} kernels {'overlapped' if has_lanes else 'in a chain'}"]
    for name, one, many in (("<loop>", "loop", "loops"), ("<branch>", "branch", "branches")):
        if count := names.count(name):
            parts.append(f"{count} {one if count == 1 else many} on the GPU")
    return ", ".join([*parts, f"{scratch_size} bytes of scratch"])
