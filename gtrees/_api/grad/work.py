"""Compiles work of one structure once, and passes its constants in."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ..._base import forks, internals
from ..._base.config import config
from ..._base.types import Aval, Leaf, PyTree
from ..._plan.operations import with_weak_type
from ..function import Function
from .actions import Constant

Compute = Callable[[Sequence[Leaf], Sequence[Leaf]], PyTree]
"""Takes some leaves and the constants. It must hold none of the values of any one call."""


class Work:
    """Arrays and floats are always passed in. The other numbers are too, once one has changed."""

    def __init__(self) -> None:
        self.calls = 0
        self.refusal: str | None = None
        """Why it cannot be compiled."""
        self._variant: tuple[Function, Sequence[int], bytes | None] | None = None

    @property
    def is_compiled(self) -> bool:
        return self._variant is not None

    def prepare(
        self,
        constants: Sequence[Constant],
        compute: Compute,
        compiled: Callable[[Callable[..., PyTree]], Function],
    ) -> tuple[Function, list[Leaf]]:
        """Returns a function, and the arguments that it takes before the leaves."""
        values = [each.value for each in constants]
        variant = self._variant
        if variant is None or variant[2] != _bytes(constants, variant[1]):
            fixed = [i for i, x in enumerate(constants) if not x.is_data and _is_number(x)]
            fixed = fixed if variant is None else []
            avals = [each.aval for each in constants]
            groups = _groups(constants, fixed)
            known = {i: np.asarray(values[i], avals[i].dtype) for i in fixed}
            function = compiled(_taking(compute, avals, groups, known))
            variant = self._variant = function, fixed, _bytes(constants, fixed)
        passed = [
            values[group] if type(group) is int else _vector(constants, group)
            for group in _groups(constants, variant[1])
        ]
        return variant[0], [np.asarray(x) if isinstance(x, np.ndarray) else x for x in passed]


def _is_number(constant: Constant) -> bool:
    return not constant.aval.shape and not isinstance(constant.value, jax.Array)


def types_of(constants: Sequence[Constant]) -> Hashable:
    """Returns what must be equal, beside the structure, for two calls to be the same work."""
    return tuple((each.aval, _is_number(each)) for each in constants)


def _bytes(constants: Sequence[Constant], chosen: Sequence[int]) -> bytes:
    return b"".join(_vector(constants, [index]).tobytes() for index in chosen)


def _vector(constants: Sequence[Constant], group: Any) -> np.ndarray:
    return np.array([constants[index].value for index in group], constants[group[0]].aval.dtype)


def _groups(constants: Sequence[Constant], fixed: Sequence[int]) -> list[int | list[int]]:
    """Gives each array an argument, and all numbers of one dtype another."""
    arrays, numbers, left_out = [], collections.defaultdict(list), set(fixed)
    for index, each in enumerate(constants):
        if index not in left_out:
            (numbers[each.aval.dtype] if _is_number(each) else arrays).append(index)
    return [*arrays, *numbers.values()]


def _taking(
    compute: Compute,
    avals: Sequence[Aval],
    groups: Sequence[int | list[int]],
    known: dict[int, np.ndarray],
) -> Callable[..., PyTree]:
    def function(*arguments: Leaf) -> PyTree:
        values: dict[int, Leaf] = {
            index: internals.weak_scalar(x) if avals[index].weak_type else x
            for index, x in known.items()
        }
        for group, argument in zip(groups, arguments, strict=False):
            if isinstance(group, int):
                values[group] = argument
            else:
                values.update(zip(group, jax.lax.split(argument, [1] * len(group)), strict=True))
                values.update((index, values[index].reshape(())) for index in group)
        constants = [with_weak_type(values[index], aval) for index, aval in enumerate(avals)]
        return compute(arguments[len(groups) :], constants)

    return function


class Works:
    """The latest structures that were seen."""

    def __init__(self) -> None:
        self._works: collections.OrderedDict[Hashable, Work] = collections.OrderedDict()
        self._lock = forks.new_lock()

    def find(self, key: Hashable) -> Work:
        with self._lock:
            work = self._works[key] = self._works.pop(key, None) or Work()
            while len(self._works) > config.max_signatures:
                self._works.popitem(last=False)
        work.calls += 1
        return work

    def clear(self) -> None:
        self._works.clear()
