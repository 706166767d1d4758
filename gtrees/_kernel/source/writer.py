"""Lines of source, and arithmetic on indices that is done at once where they are known."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ..graph import INDEX, Shape, Unsupported
from .spelling import type_name

MOST_LINES = 24_000

Number = int | str
"""This is a known index, or an expression that needs no brackets around it."""
Index = tuple[Number, ...]


class Writer:
    """It remembers the variables that are in scope, so that a stage computes nothing twice."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.known: dict[Hashable, str] = {}
        self._depth, self._numbers = 1, itertools.count()
        self._flats: dict[tuple[Index, Shape], Number] = {}

    def line(self, text: str) -> None:
        if len(self.lines) >= MOST_LINES:
            raise Unsupported(f"its source has over {MOST_LINES:,} lines")
        self.lines.append("  " * self._depth + text)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, dtype: np.dtype, expression: str) -> str:
        self.line(f"const {type_name(dtype)} {(name := self.name('v'))} = {expression};")
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        known, self._depth = dict(self.known), self._depth + 1
        yield
        self.known, self._depth = known, self._depth - 1
        self.line("}")

    @contextlib.contextmanager
    def count(self, start: Number, end: int, step: int = 1, unroll: int = 1) -> Iterator[str]:
        """Opens a loop, and yields its variable."""
        name = self.name("k")
        self.line(f"#pragma unroll {unroll}")
        with self.block(f"for (int {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name

    def unflattened(self, flat: Number, shape: Shape) -> Index:
        index = tuple(
            self._digit(flat, step, size, d) for d, (size, step) in enumerate(_axes(shape))
        )
        self._flats[index, shape] = flat
        return index

    def _digit(self, flat: Number, step: int, size: int, axis: int) -> Number:
        if isinstance(flat, int):
            return flat // step % size
        if step == 1 and not axis:
            return flat
        text = f"u32({flat})" + f" / {step}" * (step > 1) + f" % {size}" * (axis > 0)
        if text not in self.known:
            self.known[text] = self.let(INDEX, text)
        return self.known[text]

    def flattened(self, index: Index, shape: Shape) -> Number:
        if shape and (flat := self._flats.get((index, shape))) is not None:
            return flat
        return total([times(i, step) for i, (_, step) in zip(index, _axes(shape), strict=True)])


def times(number: Number, factor: int) -> Number:
    if isinstance(number, int):
        return number * factor
    return number if factor == 1 else f"({number} * {factor})"


def total(numbers: Sequence[Number]) -> Number:
    known = sum(each for each in numbers if isinstance(each, int))
    terms = [each for each in numbers if isinstance(each, str)]
    if not terms:
        return known
    terms += [str(known)] if known else []
    return terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"


def _axes(shape: Shape) -> list[tuple[int, int]]:
    """Returns the size and the stride of each axis."""
    return [(size, math.prod(shape[d + 1 :])) for d, size in enumerate(shape)]
