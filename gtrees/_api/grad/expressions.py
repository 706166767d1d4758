"""Arithmetic on Python numbers and NumPy data that is done on the host before each call."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

_PLAIN = (type(None), type(...), bool, int, str, type, np.dtype)
_HOST_TYPES = frozenset({int, float, complex, np.ndarray})
# Past this many, the arguments that they come from are static instead.
_MAX_INPUTS = 64


def is_host_data(value: Any) -> bool:
    """Whether it is a Python number or NumPy data. A `bool` is static, and does not count."""
    return type(value) in _HOST_TYPES or isinstance(value, (np.number, np.bool_))


def fits_device(value: Any) -> bool:
    """Whether JAX takes it as an argument, with or without x64."""
    if type(value) is int:
        return -(2**31) <= value < 2**31
    if type(value) is np.ndarray:
        return value.dtype.kind not in "OSUmM"
    return type(value) is bool or is_host_data(value)


@dataclasses.dataclass(frozen=True, slots=True)
class Expression:
    """A computation on the leaves of a call's arguments. Equal ones compute the same."""

    key: Hashable
    evaluate: Callable[[Sequence[Any]], Any] = dataclasses.field(compare=False)
    leaves: frozenset[int] = dataclasses.field(default=frozenset(), compare=False)
    size: int = dataclasses.field(default=0, compare=False)


def leaf(index: int) -> Expression:
    def evaluate(leaves: Sequence[Any]) -> Any:
        if type(value := leaves[index]) in _HOST_TYPES or is_host_data(value):
            return value
        raise TypeError("this leaf is not on the host")

    return Expression(index, evaluate, frozenset({index}))


def constant(value: Any) -> Expression:
    """Raises `TypeError` if the value has no key."""
    key = key_of(value)
    kept = value.copy() if isinstance(value, (np.ndarray, list)) else value
    return Expression(key, lambda _: kept)


def applied(
    function: Callable[..., Any], args: Sequence[Expression], kwargs: Mapping[str, Expression]
) -> Expression:
    parts = [*args, *kwargs.values()]
    return Expression(
        (function, *kwargs, *[part.key for part in parts]),
        _evaluator(function, args, kwargs),
        frozenset().union(*[part.leaves for part in parts]),
        1 + sum(part.size for part in parts),
    )


def _evaluator(
    function: Callable[..., Any], args: Sequence[Expression], kwargs: Mapping[str, Expression]
) -> Callable[[Sequence[Any]], Any]:
    if len(args) == 2 and not kwargs:  # Most are, and this is much faster.
        left, right = (each.evaluate for each in args)
        return lambda leaves: function(left(leaves), right(leaves))

    def evaluate(leaves: Sequence[Any]) -> Any:
        named = {name: each.evaluate(leaves) for name, each in kwargs.items()} if kwargs else kwargs
        return function(*[each.evaluate(leaves) for each in args], **named)

    return evaluate


def key_of(value: Any) -> Hashable:
    """A key that is equal for values that cannot be told apart. Raises `TypeError` if none is."""
    kind = type(value)
    if issubclass(kind, _PLAIN):
        return kind, value
    if kind in (tuple, list):
        return kind, *map(key_of, value)
    if kind is slice:
        return kind, key_of((value.start, value.stop, value.step))
    if is_host_data(value) and not (data := np.asarray(value)).dtype.hasobject:
        return kind, data.dtype, data.shape, hashlib.sha256(data.tobytes()).digest()
    raise TypeError(f"a {kind.__name__} has no key")


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """What to compute before each call with one structure of arguments."""

    inputs: tuple[Expression, ...] = ()
    """Their values meet JAX arrays, and are passed in as traced arguments."""
    statics: frozenset[Expression] = frozenset()
    """Python uses their values, so each is a signature of its own."""

    def extended(self, inputs: Sequence[Expression], statics: set[Expression]) -> "Recipe":
        """Returns itself if it has them all."""
        all_inputs = tuple(dict.fromkeys((*self.inputs, *inputs)))
        all_statics = self.statics | statics
        if (len(all_inputs), len(all_statics)) == (len(self.inputs), len(self.statics)):
            return self
        if len(all_inputs) + len(all_statics) > _MAX_INPUTS:
            indices = {index for each in (*all_inputs, *all_statics) for index in each.leaves}
            return Recipe((), frozenset(map(leaf, indices)))
        fixed = {each.key for each in all_statics}
        return Recipe(tuple(each for each in all_inputs if not each.leaves <= fixed), all_statics)

    def prepare(self, leaves: Sequence[Any]) -> tuple["Choice", list[Any]]:
        """The static and the traced argument to add to a call."""
        inputs = [_attempt(each, leaves, _as_input) for each in self.inputs]
        if not self.statics:
            return self._only_choice, inputs
        keys = tuple([_attempt(each, leaves, key_of) for each in self.statics])
        return Choice(self, keys), inputs

    @functools.cached_property
    def _only_choice(self) -> "Choice":
        """A signature is found faster by the very object that it holds."""
        return Choice(self)


@dataclasses.dataclass(frozen=True, slots=True)
class Choice:
    """A recipe with the values of its static expressions."""

    recipe: Recipe
    keys: tuple[Hashable, ...] = ()

    def __repr__(self) -> str:
        return f"values {hash(self.keys) % 10**6}"


def _as_input(value: Any) -> Any:
    if type(value) is float:
        return value
    if type(value) is bool:
        return np.bool_(value)
    return value if fits_device(value) else None


def _attempt(expression: Expression, leaves: Sequence[Any], convert: Callable[[Any], Any]) -> Any:
    """Returns None if it fails. The call's path may avoid it, and otherwise its trace raises."""
    try:
        return convert(expression.evaluate(leaves))
    except Exception:
        return None
