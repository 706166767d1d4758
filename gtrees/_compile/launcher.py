"""Describes a captured subgraph to the extension."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _ops
from .._base import internals
from .._base.config import config
from .._base.types import Aval, Device, Leaf
from .outline import Part
from .subgraph import Input, Output, Subgraph, nbytes


class Capture(NamedTuple):
    """What a back end makes of a subgraph."""

    launcher: _ops.Launcher
    summary: str
    compile_ahead: Callable[[Sequence[Leaf], bool], None] | None = None
    """Set if the first launch would compile. It takes the inputs and whether they are committed."""
    parts: Sequence[Part] = ()
    """The loops and conditions that the GPU decides by itself."""


def make_launcher(
    subgraph: Subgraph,
    device: _ops.Device,
    inputs: Sequence[Input],
    outputs: Mapping[int, Output],
    **details: Any,
) -> _ops.Launcher:
    """Takes the inputs and outputs that are in the pool, the latter by their positions."""
    slot_of = {each.leaf: slot for slot, each in enumerate(inputs)}
    return _ops.Launcher(
        device,
        subgraph.target.name,
        [
            _ops.InputSpec(leaf, nbytes(aval), aval.dtype, layout(device.jax_device, aval), donated)
            for leaf, aval, donated in inputs
        ],
        [
            _ops.OutputSpec(position, aval, nbytes(aval), None if leaf is None else slot_of[leaf])
            for position, (aval, leaf) in outputs.items()
        ],
        config.max_recordings,
        **details,
    )


def layout(device: Device, aval: Aval) -> Any:
    """Returns the layout that an array must have to be read in place, or None if any will do."""
    return internals.row_major_layout(device, aval) if aval.ndim > 1 else None
