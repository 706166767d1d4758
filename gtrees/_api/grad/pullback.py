"""The pullback of a compiled `vjp`, whose backward pass is compiled too."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ... import _proof
from ..._base import internals
from ..._base.types import Leaf, PyTree

Compile = Callable[[Callable[..., PyTree]], Callable[..., PyTree]]


class _Backward:
    """The backward pass of one path through the function."""

    def __init__(self, structure: Any, constants: list[Any], compile: Compile) -> None:
        """`constants` has None for each leaf of JAX's pullback that is passed in."""
        self.rebuild = functools.partial(_rebuild, structure, constants)
        self._compile = compile

    @functools.cached_property
    def compiled(self) -> Callable[..., PyTree]:
        rebuild = self.rebuild
        return self._compile(lambda residuals, cotangent: rebuild(residuals)(cotangent))


def _rebuild(structure: Any, constants: list[Any], residuals: tuple[Leaf, ...]) -> Any:
    passed = iter(residuals)
    return structure.unflatten([next(passed) if each is None else each for each in constants])


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_residuals"], meta_fields=["_backward"]
)
@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Pullback:
    """Takes the cotangent of the result, and returns a tuple with one for each primal."""

    _residuals: tuple[Any, ...]
    _backward: _Backward

    def __call__(self, *cotangent: Any, **kwargs: Any) -> Any:
        if len(cotangent) == 1 and not kwargs:
            try:
                return self._backward.compiled(self._residuals, *cotangent)
            except Exception:
                pass  # It has had no effect, and JAX says best what is wrong.
        return self._backward.rebuild(self._residuals)(*cotangent, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._backward.rebuild(self._residuals), name)


def compile_pullback(pullback: Any, compile: Compile) -> Pullback:
    """Takes JAX's pullback, on the branch tracer."""
    leaves, structure = jax.tree.flatten(pullback)
    leaves, trace = list(map(_proof.as_array, leaves)), internals.current_trace()
    # A loop's constants would make the last subgraph's results as many as its trips.
    constants = list(map(trace.constant_of, leaves))
    residuals = [x for x, constant in zip(leaves, constants, strict=True) if constant is None]
    # With no array at all, the backward pass would not know the device of the forward one.
    return Pullback(
        tuple(residuals or [jnp.zeros((), bool)]), _Backward(structure, constants, compile)
    )
