"""Runs an executable on dummy arrays, to capture it.

It never uses the caller's arrays, as the copies that XLA makes after the marker really run.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import _ops
from ..._base import dlpack, internals
from ..._base.types import Device
from ..subgraph import Input, Output, Subgraph, Uncapturable, nbytes
from . import fft_plans, frees, hlo
from .lowering import NO_LEAF

_ALIGNMENT = 512

# Each parameter, after its address.
_Placed = Sequence[tuple[int, Input]]


class Runs(NamedTuple):
    """The runs of one executable, which need the gate to themselves.

    It never runs on the user's arrays, as XLA's copies after the marker really happen.
    """

    subgraph: Subgraph
    executable: internals.BareExecutable
    needs: hlo.Needs
    device: _ops.Device
    private: Device

    def capture_twice(self, parameters: list[Input]) -> tuple[list[Any], list[Output]]:
        """Every slot moves by its own amount between the two, which tells pointers from numbers."""
        offsets = [_dummy_offsets(parameters, gap) for gap in (_ALIGNMENT, 2 * _ALIGNMENT)]
        dummies = _ops.cuda.DummyRange()
        base = dummies.open(self.device, offsets[1][-1])
        places = [_place(parameters, base, each) for each in offsets]
        try:
            if self.needs.rehearsal:
                self._rehearse(places[0])
            runs = list(map(self._capture, places))
            (first, outputs, _), (second, same_outputs, _) = runs
            del runs, _
        finally:
            dummies.close()
        if outputs != same_outputs:
            raise Uncapturable("two captures of it reuse different donated inputs")
        return [first, second], outputs

    def _rehearse(self, parameters: _Placed) -> None:
        """It ends whatever the dummies hold, as every loop has a fixed length."""
        views, capture = self._views(parameters), _ops.cuda.Capture()
        with fft_plans.complete_copies(self.device):
            capture.arm_for_rehearsal()
            self._run(views, capture)

    def _capture(self, parameters: _Placed) -> tuple[Any, list[Output], list[Any]]:
        subgraph, views, capture = self.subgraph, self._views(parameters), _ops.cuda.Capture()
        if self.needs.marks:
            capture.expect_marks(self.device)
        with self._without_frees(capture):
            capture.arm()
            results = self._run(views, capture)
        places = [result.unsafe_buffer_pointer() if result.size else 0 for result in results]
        avals = [each.aval for each in (*subgraph.inputs, *subgraph.outputs)]
        leaf_at = {address: each.leaf for address, each in parameters if each.leaf != NO_LEAF}
        capture.finish(list(zip([*leaf_at, *places], map(nbytes, avals), strict=True)))
        outputs = [
            Output(output.aval, leaf_at.get(place))
            for output, place in zip(subgraph.outputs, places, strict=True)
        ]
        return capture, outputs, results

    @contextlib.contextmanager
    def _without_frees(self, capture: Any) -> Iterator[None]:
        if self.needs.workspaces:
            # A pointer into a workspace that is gone would pass for a number. So an array is
            # dropped here too, to prove that this XLA does put its frees off.
            probe = internals.put(np.zeros(1, np.uint8), self.private)
            look = functools.partial(
                _ops.cuda.allocation_id, self.device, probe.unsafe_buffer_pointer()
            )
            before = look()
            with frees.put_off(self.private, capture):
                probe.delete()
                yield
                if before is None or look() != before:
                    raise Uncapturable("XLA frees a library's workspace while it is captured")
        elif frees.are_pooled(self.device.jax_device):
            yield
        else:
            with frees.put_off(self.private, capture):
                yield

    def _run(self, views: list[Any], armed: Any) -> list[Any]:
        try:
            return jax.block_until_ready(self.executable(views))
        finally:
            armed.disarm()

    def _views(self, parameters: _Placed) -> list[Any]:
        private = self.private
        return [
            internals.from_dlpack(
                _ops.cuda.dlpack_of_address(address, dlpack.describe(each.aval, private)), private
            )
            for address, each in parameters
        ]


def _dummy_offsets(parameters: list[Input], gap: int) -> list[int]:
    """Where each parameter starts, and then where they end."""
    sizes = (-(-nbytes(each.aval) // _ALIGNMENT) * _ALIGNMENT + gap for each in parameters)
    return list(itertools.accumulate(sizes, initial=gap))


def _place(parameters: list[Input], base: int, offsets: list[int]) -> _Placed:
    return [(base + offset, each) for offset, each in zip(offsets[:-1], parameters, strict=True)]
