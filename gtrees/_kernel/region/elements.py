"""Reads StableHLO's elementwise operations, each on the types that it is known to take."""

import jax.numpy as jnp
import numpy as np

from ..._base.internals import stablehlo
from ..graph import BOOL, Unsupported, Value, constant
from .builder import Builder
from .syntax import Operation, dtype_of

_OF_FLOATS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil cosh cosine erf erf_inv erfc exp2 exponential
    exponential_minus_one floor fma is_finite lgamma log log2 log_plus_one next_after power
    round_nearest_afz round_nearest_even rsqrt sine sinh sqrt tan tanh
"""
_OF_INTEGERS = "count_leading_zeros popcnt shift_left shift_right_arithmetic shift_right_logical"
# The letters stand for booleans, integers and floats.
_TYPES = {
    **dict.fromkeys(_OF_FLOATS.split(), "f"),
    **dict.fromkeys(_OF_INTEGERS.split(), "i"),
    **dict.fromkeys(["and", "not", "or", "xor"], "bi"),
    **dict.fromkeys(["abs", "divide", "negate", "remainder", "sign", "subtract"], "if"),
    **dict.fromkeys(["add", "maximum", "minimum", "multiply"], "if"),
    **dict.fromkeys(["convert", "select"], "bif"),
}
_NOT_OF_16_BITS = ("fma", "next_after")
_ON_BOOLEANS = {"add": "or", "maximum": "or", "minimum": "and", "multiply": "and"}


def read(builder: Builder, operation: Operation, *operands: Value) -> Value:
    name = operation.name.partition(".")[2]
    if not operands or len(operation.results) != 1:
        raise Unsupported(f"`{name}` cannot be part of a kernel")
    first, dtype = operands[0], dtype_of(operation.result)
    match name:
        case "compare":
            return _compare(builder, operation, *operands)
        case "clamp":
            above = apply(builder, "maximum", operands[1], first)
            return apply(builder, "minimum", above, operands[2])
        case "square":
            return apply(builder, "multiply", first, first)
        case "bitcast_convert" if first.dtype.itemsize == dtype.itemsize:
            return builder.map(name, first, dtype=dtype)
        case "reduce_precision" if _keeps_all_bits(operation, dtype):
            return rounded(builder, first)
    return apply(builder, name, *operands, dtype=dtype)


def apply(builder: Builder, name: str, *operands: Value, dtype: np.dtype | None = None) -> Value:
    given = operands[-1].dtype
    letter = "b" if given == BOOL else "i" if given.kind in "iu" else "f"
    name = _ON_BOOLEANS.get(name, name) if letter == "b" else name
    if letter not in _TYPES.get(name, "") or (name in _NOT_OF_16_BITS and given.itemsize == 2):
        raise Unsupported(f"`{name}` of {given} cannot be part of a kernel")
    return builder.map(name, *operands, dtype=dtype)


def rounded(builder: Builder, value: Value) -> Value:
    """Keeps a product from being fused into a sum, as compensated arithmetic relies on that."""
    factors = value.operands_of("multiply") if value.dtype in (np.float32, np.float64) else ()
    return builder.map("rounded_product", *factors) if factors else value


def widened(dtype: np.dtype) -> np.dtype:
    """Returns the type in which XLA adds up values of this one."""
    return np.dtype(np.float32) if dtype in (jnp.bfloat16, jnp.float16) else dtype


def in_total_order(builder: Builder, value: Value) -> Value:
    """Returns integers that are in the order of the floats, with NaNs and signed zeros apart."""
    if value.dtype.kind in "biu":
        return value
    dtype = np.dtype(f"i{value.dtype.itemsize}")
    bits = builder.map("bitcast_convert", value, dtype=dtype)
    flipped = builder.map("xor", bits, constant(np.iinfo(dtype).max, dtype))
    return builder.map("select", builder.map("lt", bits, constant(0, dtype)), flipped, bits)


def _compare(builder: Builder, operation: Operation, *operands: Value) -> Value:
    attributes = operation.attributes
    if "compare_type" in attributes and "TOTALORDER" in str(attributes["compare_type"]):
        operands = tuple(in_total_order(builder, each) for each in operands)
    direction = stablehlo.ComparisonDirectionAttr(attributes["comparison_direction"]).value
    return builder.map(direction.lower(), *operands)


def _keeps_all_bits(operation: Operation, dtype: np.dtype) -> bool:
    limits, attributes = jnp.finfo(dtype), operation.attributes
    exponent, mantissa = attributes["exponent_bits"].value, attributes["mantissa_bits"].value
    return exponent >= limits.nexp and mantissa >= limits.nmant
