"""Finds the result of a map without running it, where that is exactly what a GPU would get."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..graph import BOOL, Kind, Value, constant

_EXACT: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "multiply": np.multiply,
    "ne": np.not_equal,
    "negate": np.negative,
    "next_after": np.nextafter,
    "not": np.invert,
    "or": np.bitwise_or,
    "select": np.where,
    "sqrt": np.sqrt,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}


def computed(function: str, operands: Sequence[Value], dtype: np.dtype) -> Value | None:
    """Returns the constant that a map of constants gives, unless it lies at an edge."""
    nodes = [node for each in operands if (node := each.made_by(Kind.CONSTANT))]
    if len(nodes) < len(operands):
        return None
    with np.errstate(all="ignore"):
        result = _compute(function, [node.detail for node in nodes], dtype)
        # The bits of a NaN depend on the processor that makes it.
        if result is None or np.any(result != result):
            return None
        return constant(np.asarray(result).astype(dtype))


def _compute(function: str, arrays: Sequence[np.ndarray], dtype: np.dtype) -> Any:
    first, last, is_whole = arrays[0], arrays[-1], arrays[0].dtype.kind in "biu"
    if function in _EXACT:
        return _EXACT[function](*arrays)
    if function == "convert":
        is_in_range = is_whole or dtype.kind not in "iu" or np.all((first >= 0) & (first < 128))
        return first if is_in_range else None
    if function == "bitcast_convert":
        return first.view(dtype)
    if function == "divide" and not is_whole:
        return first / last
    if function in ("maximum", "minimum") and (is_whole or np.all((first != 0) | (last != 0))):
        return getattr(np, function)(*arrays)
    return None


def shortened(function: str, operands: Sequence[Value], dtype: np.dtype) -> Value | None:
    """Returns an operand or a constant that equals the map for all values of the other operands."""
    first, last = operands[0], operands[-1]
    if function == "select":
        if first.number is not None or operands[1] is last:
            return operands[1] if first.number else last
        is_itself = dtype == BOOL and operands[1].number and last.number is not None
        return first if is_itself else None
    if function in ("convert", "bitcast_convert") and first.dtype == dtype:
        return first
    if function == "not":
        return next(iter(first.operands_of("not")), None)
    if function in ("and", "or", "maximum", "minimum") and first is last:
        return first
    if dtype == BOOL and (truth := _compared(function, first, last)) is not None:
        return constant(truth)
    if function in ("maximum", "minimum") and (is_less := _compared("le", first, last)) is not None:
        return last if is_less == (function == "maximum") else first
    for known, other in ((first, last), (last, first)):
        if known.number is None:
            continue
        if function in ("and", "or") and dtype == BOOL:
            return other if known.number == (function == "and") else known
        if function in ("eq", "ne") and known.dtype == BOOL and known.number == (function == "eq"):
            return other
        if function == "multiply" and known.number == 1:
            return other
        if function in ("add", "or", "xor") and dtype.kind in "iu" and known.number == 0:
            return other
    return None


def _compared(function: str, first: Value, last: Value) -> bool | None:
    """Returns how two integers are ordered, if their bounds tell."""
    if function not in ("ge", "gt", "le", "lt") or first.dtype.kind not in "iu":
        return None
    (low, high), (least, most) = bounds(first), bounds(last)
    answers = {bool(_EXACT[function](*pair)) for pair in ((low, most), (high, least))}
    return answers.pop() if len(answers) == 1 else None


def bounds(value: Value, depth: int = 12) -> tuple[int, int]:
    """Returns the least and the most that an integer can be."""
    if value.number is not None:
        return int(value.number), int(value.number)
    limits, parts = np.iinfo(value.dtype), value.operands_of("select")[1:]
    if branch := value.made_by(Kind.BRANCH):
        parts = [each.results[branch.results.index(value)] for each in branch.blocks]
    if depth and parts:
        lows, highs = zip(*(bounds(each, depth // 2) for each in parts), strict=True)
        return min(lows), max(highs)
    if depth and (terms := value.operands_of("add")) and terms[1].number is not None:
        low, high = (each + int(terms[1].number) for each in bounds(terms[0], depth - 1))
        if limits.min <= low and high <= limits.max:
            return low, high
    return limits.min, limits.max
