"""The tracer that the user's function holds, and what Python can read of it."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import internals
from .requests import Part
from .stretch import TracedValue


class BranchTracer(internals.TracerBase):
    """JAX's `bool`, `int` and `index` go through `to_concrete_value`, also under `grad`."""

    __slots__ = ("_value",)

    def __init__(self, trace: Any, value: TracedValue) -> None:
        super().__init__(trace, value.aval)
        self._value = value

    def __del__(self) -> None:
        self._value.is_alive = False
        if self._value.register is not None:
            self._trace.dead.append(self._value.register)

    def to_concrete_value(self) -> Any:
        array = self._trace.answer(self, frame := sys._getframe(1), is_probe=True)
        is_integer = not self.shape and jnp.issubdtype(self.dtype, jnp.integer)
        if array is None and is_integer and internals.prober(frame) is internals.POWER:
            self._trace.unlike_eager = "has an exponent that is an array of one integer"
        return array

    def _short_repr(self) -> str:
        if not internals.is_naming_a_function():
            self._trace.unlike_eager = "makes text of a traced value"
        return super()._short_repr()

    def block_until_ready(self) -> "BranchTracer":
        return self

    def __format__(self, specification: str) -> str:
        array = self._trace.answer(self, sys._getframe(1), is_probe=False)
        return format(repr(self) if array is None else array, specification)


def _reading(name: str) -> Callable[..., Any]:
    def method(self: BranchTracer, *args: Any, **kwargs: Any) -> Any:
        array = self._trace.answer(self, sys._getframe(1), is_probe=False)
        owner = super(BranchTracer, self) if array is None else array
        return getattr(owner, name)(*args, **kwargs)

    return method


for _name in ("__array__", "__complex__", "__float__", "__str__", "tobytes", "tolist"):
    setattr(BranchTracer, _name, _reading(_name))


def reduce_to(part: Part, x: Any) -> Any:
    """The guard for that part of `x`."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if part is Part.INTEGER and is_float:
        return jnp.trunc(x)
    if part is not Part.TRUTH or x.dtype == np.bool_:
        return x
    if is_float and x.dtype.itemsize > 1:
        # XLA compares subnormal numbers as zero, and Python does not.
        bits = jax.lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
        x = jax.lax.add(bits, bits)
    return jax.lax.ne(x, np.zeros((), x.dtype))
