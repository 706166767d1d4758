"""Guards the first call of a plain piece with an FFT, in which cuFFT makes its plans.

ops/cuda/complete_copies.h says against what. A captured program's rehearsal has the same guard. An
FFT in a branch or a loop that the first call skips runs unguarded later, as it does under JAX.
"""

from collections.abc import Callable

import jax

from ... import _ops
from ..._base import internals
from ..._base.types import Leaf
from .. import equations
from ..subgraph import Subgraph


def guarded(function: Callable[..., list[Leaf]], subgraph: Subgraph) -> Callable[..., list[Leaf]]:
    """Returns `function` itself if it needs no guard, or if gtrees has left its GPU to JAX."""
    device = _ops.Device.of(subgraph.target.device)
    is_ours = device.is_started and internals.cuda_ordinal(device.jax_device) is not None
    if not is_ours or all(each.name != "fft" for each in equations.walk(subgraph.live.jaxpr)):
        return function
    has_run = False

    def call(*inputs: Leaf) -> list[Leaf]:
        nonlocal has_run
        if has_run:
            return function(*inputs)
        results = _ops.cuda.with_complete_copies(
            device, lambda: jax.block_until_ready(function(*inputs))
        )
        has_run = True
        return results

    return call
