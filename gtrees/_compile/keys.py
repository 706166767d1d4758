"""Keys that are equal when the parameters of two equations mean the same.

A key has two halves. The *outline* is plain data, and is the same whenever a pure function runs
again. The *objects* are all else, such as callbacks, which a run may make afresh.
"""

import dataclasses
import enum
import functools
import hashlib
import types
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from .._base import internals

_PLAIN = (type(None), bool, internals.Unspecified, int, str, bytes)
_EQUAL_IF_ALIKE = (np.dtype, types.MethodType, types.BuiltinMethodType)
_MAX_BYTES_KEPT = 4096


class Hashed:
    """A large key that is hashed once."""

    __slots__ = ("_hash", "_key")

    def __init__(self, key: Hashable) -> None:
        self._key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Hashed and self._hash == other._hash and self._key == other._key


class _Identity:
    """A key that equals only another key for the very same object."""

    __slots__ = ("_object",)

    def __init__(self, kept: Any) -> None:
        self._object = kept

    def __hash__(self) -> int:
        return id(self._object)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and self._object is other._object


_jaxprs: weakref.WeakKeyDictionary[Any, tuple[Hashed, Hashed]] = weakref.WeakKeyDictionary()


def outline_of_params(params: Mapping[str, Any], objects: list[Hashable]) -> Hashable:
    """Appends the other half to `objects`. Subgraphs are never differentiated."""
    if "call_jaxpr" in params:
        params = {name: x for name, x in params.items() if name not in internals.DERIVATIVE_RULES}
    return *params, *[_outline(value, objects) for value in params.values()]


def _outline(value: Any, objects: list[Hashable]) -> Hashable:
    kind = type(value)
    if kind in _PLAIN or isinstance(value, (np.dtype, enum.Enum)):
        return kind, value
    if isinstance(value, tuple):
        return kind.__name__, *[_outline(item, objects) for item in value]
    if isinstance(value, internals.JAXPR_TYPES):
        if (key := _jaxprs.get(value)) is None:
            key = _jaxprs[value] = key_of_jaxpr(value)
        objects.append(key[1])
        return key[0]
    if isinstance(value, (int, float, complex, np.generic, np.ndarray)):
        # By bytes, as 0.0 equals -0.0 and NaN does not equal itself.
        data = np.asarray(value)
        is_small = data.nbytes <= _MAX_BYTES_KEPT
        return data.dtype, data.shape, data.tobytes() if is_small else digest(data)
    objects.append(_object(value, is_jaxs=True))
    return None


def digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def key_of_jaxpr(closed: Any) -> tuple[Hashed, Hashed]:
    jaxpr = internals.open_jaxpr(closed)
    objects: list[Hashable] = []
    numbers: dict[Any, int] = {}

    def atoms(variables: Any) -> Hashable:
        return tuple(
            (v.aval, _outline(v.val, objects))
            if isinstance(v, internals.Literal)
            else (v.aval, numbers.setdefault(v, len(numbers)))
            for v in variables
        )

    outline = [atoms([*jaxpr.constvars, *jaxpr.invars])]
    outline += [_outline(constant, objects) for constant in getattr(closed, "consts", ())]
    for equation in jaxpr.eqns:
        objects += (equation.primitive, equation.ctx)
        params = outline_of_params(equation.params, objects)
        outline.append(
            (equation.primitive.name, params, atoms(equation.invars), atoms(equation.outvars))
        )
    return Hashed((*outline, atoms(jaxpr.outvars))), Hashed(tuple(objects))


def _object(value: Any, is_jaxs: bool, depth: int = 0) -> Hashable:
    """JAX wraps a callback anew for each use, so its wrappers are compared by what they hold.

    JAX's own lists and dictionaries never change; the user's may, and go by identity.
    """
    kind = type(value)

    def of_all(items: Any, are_jaxs: bool) -> Hashable:
        return kind, *[_object(item, are_jaxs, depth + 1) for item in items]

    if depth > 8:
        return _Identity(value)
    if kind in (float, complex) or isinstance(value, np.generic):
        return kind, _outline(value, [])
    is_bare_tuple = issubclass(kind, tuple) and not hasattr(value, "__dict__")
    if is_bare_tuple or (is_jaxs and kind is list):
        return of_all(value, False)
    if is_jaxs and kind is dict:
        return of_all(value.items(), False)
    if kind is jax.tree_util.PyTreeDef:
        return _tree(value, depth)
    if kind is functools.partial:
        return of_all([value.func, value.args, *value.keywords.items()], False)
    if kind is types.FunctionType:
        defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).items())
        shared = _Identity(value.__code__), _Identity(value.__globals__), of_all(defaults, False)
        cells = value.__closure__ or ()
        if value.__code__.co_filename.startswith(internals.JAX_FOLDER):
            return shared, of_all(map(_contents, cells), True)
        return shared, *map(_Identity, cells)
    if dataclasses.is_dataclass(kind) and kind.__module__.startswith("jax."):
        return of_all([getattr(value, each.name) for each in dataclasses.fields(kind)], False)
    # JAX itself compares a primitive's parameters by `==`, but not what a user's callback holds.
    is_of_jax = kind.__module__.partition(".")[0] in ("jax", "jaxlib")
    if depth > 0 and not (is_of_jax or kind in _PLAIN or isinstance(value, _EQUAL_IF_ALIKE)):
        return _Identity(value)
    try:
        hash(value)
    except (TypeError, ValueError):
        return _Identity(value)
    return kind, value


def _tree(structure: Any, depth: int) -> Hashable:
    """A pytree's metadata is the user's, and may be equal without being alike."""
    nodes, waiting = [], [structure]
    while waiting:
        waiting += (children := (node := waiting.pop()).children())
        kind, data = node.node_data() or (None, None)
        nodes.append((kind, len(children), _object(data, kind is dict, depth + 1)))
    return tuple(nodes)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return cell
