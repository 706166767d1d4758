"""The CUDA back end: captures XLA's executable in a CUDA graph that can be moved to any memory.

A subgraph goes through three stages: lowering.py, compiling.py and capturing.py. Any number of
threads may be in the first two at once, and gate.py lets one capture at a time while none compiles.
"""

import functools

import jax
import numpy as np

from ... import _ops
from ..._base import internals
from ..._base.stats import Tally
from .. import background, deferred, equations
from ..launcher import Capture
from ..subgraph import Subgraph, Uncapturable
from . import capturing, compiling, frees, hlo, lowering, private
from .gate import between_captures as between_captures

_HOST_SOLVERS = "cholesky_update eig eigh geqp3 hessenberg schur svd tridiagonal tridiagonal_solve"
REFUSED = {
    "ffi_call": "is not known to be safe to capture",
    **dict.fromkeys(_HOST_SOLVERS.split(), "is a solver that cannot be captured"),
}
# If a subgraph with these could not be captured, it is cut around them.
_WITH_WORKSPACES = "cholesky fft geqrf householder_product lu ormqr qr triangular_solve"
DOUBTFUL = {
    "cond": "picks its branch on the host",
    "while": "decides on the host when to stop",
    **dict.fromkeys(_WITH_WORKSPACES.split(), "could not be captured"),
}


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


@functools.cache
def _register_handlers() -> None:
    marker = {"initialize": _ops.cuda.begin_handler(), "execute": _ops.cuda.end_handler()}
    jax.ffi.register_ffi_target(hlo.MARKER, marker, platform="CUDA")
    jax.ffi.register_ffi_target(hlo.MARK, _ops.cuda.mark_handler(), platform="CUDA")
    jax.ffi.register_ffi_target(equations.KERNEL_CALL, _ops.cuda.kernel_handler(), platform="CUDA")
    jax.ffi.register_ffi_target(
        "gtrees_reveal_stream", _ops.cuda.reveal_stream_handler(), platform="CUDA"
    )
    frees.register_handlers()


def check(subgraph: Subgraph) -> tuple[int, int]:
    """Returns how many inputs and outputs would be in the pool. Raises `Uncapturable`."""
    if not frees.can_be_put_off():
        equations.check(subgraph, dict.fromkeys(_WITH_WORKSPACES.split(), frees.NEEDS_NEWER_PLUGIN))
        if not frees.are_pooled(subgraph.target.device):
            raise Uncapturable(f"with this allocator of JAX's, it {frees.NEEDS_NEWER_PLUGIN}")
    return len(subgraph.inputs), len(subgraph.outputs)


def compile(subgraph: Subgraph, device: _ops.Device, tally: Tally) -> Capture:
    """Takes the subgraph through all three stages. Raises `Uncapturable`."""
    try:
        first = background.compiled(
            subgraph.target.name,
            subgraph.key,
            lambda: lowering.lower(subgraph, private.beside(device.jax_device)),
            compiling.compile,
        )
        compiled = compiling.mended(first, tally)
        deferred.finish()
        return capturing.capture(compiled, device)
    except (_ops.cuda.Refused, RuntimeError, MemoryError) as error:
        raise Uncapturable(f"capturing it failed: {error}") from error
