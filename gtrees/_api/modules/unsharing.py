"""Gives objects arrays of their own, where a call has left shared ones in them.

In graph mode `nnx.jit` replaces every array of its arguments with a new one. So a NumPy buffer
that the model was made from no longer changes it, and donating the model spares a snapshot that was
taken before. Nobody can tell that from keeping an array that only its object reaches. So gtrees
copies just the others, and a loop soon has none.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ... import _ops
from ..._base.libraries import flax
from ..._base.types import Leaf
from .forms import Holder


def unshare(shared: Sequence[tuple[Holder, Leaf]], objects: Sequence[Any]) -> None:
    """Replaces each leaf with a copy, in the attribute that holds it."""
    held: dict[Holder, set[int]] = {}
    for holder, leaf in shared:
        held.setdefault(holder, set()).add(id(leaf))
    for (owner, name), ids in held.items():
        old = object.__getattribute__(objects[owner], name)
        leaves, structure = jax.tree.flatten(old, is_leaf=flax.is_object)
        new = structure.unflatten([_copy(x) if id(x) in ids else x for x in leaves])
        object.__setattr__(objects[owner], name, new)


@jax.transfer_guard("allow")
def _copy(leaf: Leaf) -> Leaf:
    # On a CPU, JAX may take a NumPy array's memory for its own, whatever `may_alias` says.
    source = np.array(leaf) if isinstance(leaf, np.ndarray) else leaf
    copy = jax.device_put(source, may_alias=False)
    _ops.note_own_copy(copy)
    # To order a launch after a pending array, jaxlib holds it for a while, so it would seem shared.
    return copy.block_until_ready()
