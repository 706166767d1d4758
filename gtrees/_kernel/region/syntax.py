"""Reads the types and attributes of MLIR's objects."""

import math
import re
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from ..._base.internals import ir
from ..graph import Shape, Unsupported

Operation: TypeAlias = Any
"""MLIR's classes have no type annotations."""

_DTYPES = {
    "i1": np.dtype(np.bool_),
    "bf16": np.dtype(jnp.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# A kernel's indices have 32 bits.
_MOST_ELEMENTS = 1 << 30


def dtype_of(value: Any) -> np.dtype:
    name = str(getattr(value.type, "element_type", value.type))
    if name not in _DTYPES:
        raise Unsupported(f"values of type {name} cannot be part of a kernel")
    return _DTYPES[name]


def shape_of(value: Any) -> Shape:
    if math.prod(shape := tuple(getattr(value.type, "shape", ()))) > _MOST_ELEMENTS:
        raise Unsupported(f"it has an array of over {_MOST_ELEMENTS:,} elements")
    return shape


def integers(operation: Operation, name: str) -> list[int]:
    return list(ir.DenseI64ArrayAttr(operation.attributes[name]))


def array_of(constant: Operation) -> np.ndarray:
    """Returns a scalar if all elements of the constant are equal."""
    dtype, data = dtype_of(constant.result), ir.DenseElementsAttr(constant.attributes["value"])
    if dtype == np.bool_:
        flags = [data.get_splat_value()] if data.is_splat else ir.DenseIntElementsAttr(data)
        array = np.array([bool(each) for each in flags])
    elif dtype == jnp.bfloat16:
        array = _bfloat16s(str(data))
    else:
        array = np.asarray(memoryview(data)).view(dtype)
    return np.array(array.flat[0] if data.is_splat else array.reshape(shape_of(constant.result)))


def _bfloat16s(text: str) -> np.ndarray:
    """MLIR hands these over only as text: a string of bytes, or numbers with NaNs as their bits."""
    elements = text[len("dense<") : text.index(">")]
    if elements.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(elements[3:-1]), jnp.bfloat16)
    numbers = [
        np.uint16(int(each, 16)).view(jnp.bfloat16) if each.startswith("0x") else float(each)
        for each in re.findall(r"[^][, ]+", elements)
    ]
    return np.array(numbers, jnp.bfloat16)
