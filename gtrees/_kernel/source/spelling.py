"""Spells types, constants and functions of scalars. prelude.h defines the names that they use."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..graph import BOOL

_SINGLE = np.dtype(np.float32)
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_OF_BOOLEANS = {**_LOGIC, "not": "!{0}"}
# Signed integers must not overflow in C++, so these compute in {W}, which is unsigned and wide
# enough not to be promoted. {U} and {S} are the unsigned and the signed type of {N} bits.
_OF_INTEGERS = {
    **_LOGIC,
    "not": "~{0}",
    "add": "{W}({0}) + {W}({1})",
    "subtract": "{W}({0}) - {W}({1})",
    "multiply": "{W}({0}) * {W}({1})",
    "negate": "0 - {W}({0})",
    "abs": "{0} < 0 ? 0 - {W}({0}) : {W}({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "divide": "quotient({0}, {1})",
    "remainder": "rest({0}, {1})",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "shift_left": "{U}({1}) < {N} ? {W}({0}) << ({1} & ({N} - 1)) : 0",
    "shift_right_logical": "{U}({1}) < {N} ? {U}({0}) >> ({1} & ({N} - 1)) : 0",
    "shift_right_arithmetic": "{S}({0}) >> ({U}({1}) < {N} ? {1} & ({N} - 1) : {N} - 1)",
    "popcnt": "__popcll({U}({0}))",
    "count_leading_zeros": "__clzll({U}({0})) - (64 - {N})",
}
_SAME_IN_C = "acos acosh asin asinh atan atanh cbrt ceil cosh erf erfc floor lgamma log rsqrt"
_LIBRARY = {
    **{name: name for name in [*_SAME_IN_C.split(), "exp2", "log2", "sinh", "sqrt", "tan", "tanh"]},
    "abs": "fabs",
    "cosine": "cos",
    "erf_inv": "erfinv",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "round_nearest_afz": "round",
    "round_nearest_even": "rint",
    "sine": "sin",
}
# {f} is the suffix that C gives a function of 32 bits.
_OF_FLOATS = {
    **{name: f"{function}{{f}}({{0}})" for name, function in _LIBRARY.items()},
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negate": "-{0}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "is_finite": "isfinite({0})",
    "rounded_product": "rounded_product({0}, {1})",
    "fma": "fma{f}({0}, {1}, {2})",
    "atan2": "atan2{f}({0}, {1})",
    "next_after": "nextafter{f}({0}, {1})",
    "power": "pow{f}({0}, {1})",
    "remainder": "fmod{f}({0}, {1})",
}


def type_name(dtype: np.dtype) -> str:
    if dtype == BOOL:
        return "bool"
    return "bf16" if dtype == jnp.bfloat16 else f"{dtype.kind}{8 * dtype.itemsize}"


def literal(number: Any, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return str(bool(number)).lower()
    name, bits = type_name(dtype), 8 * dtype.itemsize
    if dtype.kind in "iu":
        if dtype == np.int32 and number >= 0:
            return str(number)
        return f"{name}({number})" if bits < 64 else f"{name}({int(number) % 2**64}ull)"
    if bits > 16 and (number == 0 or np.finfo(dtype).tiny <= abs(number) < np.inf):
        text = np.format_float_scientific(number, trim="0") + "f" * (bits == 32)
        return f"({text})" if text[0] == "-" else text
    return f"bits<{name}>(u{bits}({np.asarray(number, dtype).view(f'u{dtype.itemsize}'):#x}ull))"


def function(name: str, operands: Sequence[str], given: np.dtype, result: np.dtype) -> str:
    """The operands are names or literals. `given` is the type of the last one."""
    if name == "select":
        return "{} ? {} : {}".format(*operands)
    if name == "bitcast_convert":
        return f"bits<{type_name(result)}>({operands[0]})"
    if _is_half(given):
        operands, given = [f"f32({each})" for each in operands], _SINGLE
    if name in _COMPARISONS:
        return f" {_COMPARISONS[name]} ".join(operands)
    if name == "convert":
        return _converted(operands[0], given, result)
    if given.kind == "f":
        text = _OF_FLOATS[name].format(*operands, f="f" * (given == _SINGLE))
        return f"{type_name(result)}({text})" if _is_half(result) else text
    bits, forms = 8 * given.itemsize, _OF_BOOLEANS if given == BOOL else _OF_INTEGERS
    return forms[name].format(*operands, N=bits, U=f"u{bits}", S=f"i{bits}", W=f"u{max(bits, 32)}")


def _converted(operand: str, given: np.dtype, result: np.dtype) -> str:
    if given.kind == "f" and result.kind in "iu":
        limits = np.iinfo(result)
        return f"saturated({operand}, {literal(limits.min, result)}, {literal(limits.max, result)})"
    return f"{type_name(result)}({f'f32({operand})' if _is_half(result) else operand})"


def _is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"
