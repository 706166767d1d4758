"""Guards the runs in which cuFFT makes its plans: a rehearsal, and a plain piece's first call.

For a plan, cuFFT copies the address of a table to the GPU on CUDA's default stream, and does not
wait. XLA launches the plan's kernel at once, on a stream that does not wait for that one. On a GPU
that another process shares, the kernel may run first, and read a bad address.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

import jax

from ... import _ops
from ..._base import internals
from ..._base.types import Leaf
from .. import equations
from ..subgraph import Subgraph
from . import gate

_lock = threading.Lock()
# For each device, the uses of `complete_copies` that are under way, and the setting before them.
_holders: collections.defaultdict[_ops.Device, set[object]] = collections.defaultdict(set)
_before: dict[_ops.Device, bool] = {}


@contextlib.contextmanager
def complete_copies(device: _ops.Device) -> Iterator[None]:
    """Inside, the GPU's copies from the host return only when they have arrived."""
    holder = object()
    try:
        with gate.between_captures(), _lock:
            _holders[device].add(holder)
            _before.setdefault(device, _ops.cuda.set_complete_copies(device, True))
        yield
    finally:
        # Ctrl-C may end the wait below. The next use then restores the setting.
        _holders[device].discard(holder)
        with gate.between_captures(), _lock:
            if not _holders[device] and device in _before:
                _ops.cuda.set_complete_copies(device, _before.pop(device))


def guarded(function: Callable[..., list[Leaf]], subgraph: Subgraph) -> Callable[..., list[Leaf]]:
    """Returns `function` itself if it needs no guard, or if gtrees has left its GPU to JAX.

    An FFT in a branch or a loop that the first call skips runs unguarded later, as under JAX.
    """
    device = _ops.Device.of(subgraph.target.device)
    is_ours = device.is_started and internals.cuda_ordinal(device.jax_device) is not None
    if not is_ours or all(each.name != "fft" for each in equations.walk(subgraph.live.jaxpr)):
        return function
    has_run = False

    def call(*inputs: Leaf) -> list[Leaf]:
        nonlocal has_run
        if has_run:
            return function(*inputs)
        with complete_copies(device):
            results = jax.block_until_ready(function(*inputs))
        has_run = True
        return results

    return call
