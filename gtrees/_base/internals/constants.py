"""Copies the arrays that a jaxpr has closed over.

A jaxpr holds the user's own arrays, which may be changed or donated later. JAX reads them once, as
it compiles in the first call. gtrees may compile long after that, so it works on copies.
"""

# pyright: reportPrivateImportUsage=false

import operator
import sys
import weakref
from typing import Any

import jax
import numpy as np
from jax._src import core, dtypes, literals

from ..types import Jaxpr, Leaf
from .arrays import copy_to_device, is_concrete_array, map_key_data, plain_aval
from .classes import JAXPR_TYPES, KeyArray, Literal
from .jaxprs import hoisted_constants, open_jaxpr
from .meshes import is_one_device

# Most jaxprs close over no array, and JAX's own appear in many others.
_unchanging: weakref.WeakSet[Jaxpr] = weakref.WeakSet()
_copies: weakref.WeakKeyDictionary[Jaxpr, Jaxpr] = weakref.WeakKeyDictionary()
_originals: weakref.WeakKeyDictionary[Jaxpr, list[tuple[np.ndarray, np.ndarray]]]
_originals = weakref.WeakKeyDictionary()


def as_first_seen(value: Any) -> Any:
    """Takes a jaxpr or an equation's parameter. Its arrays keep the values of the first request."""
    if isinstance(value, tuple):
        return _map_tuple(as_first_seen, value)
    if not isinstance(value, JAXPR_TYPES) or value in _unchanging:
        return value
    if (copy := _copies.get(value)) is None:
        copy = (copier := _Copier(value)).jaxpr(value)
        _originals.setdefault(value, copier.from_numpy)
    return value if copy is value else _copies.setdefault(value, copy)


def has_changed(value: Any) -> bool:
    """Takes the same. Returns whether a NumPy array in it differs from its copy by now."""
    if isinstance(value, tuple):
        return any(map(has_changed, value))
    pairs = _originals.get(value, ()) if isinstance(value, JAXPR_TYPES) else ()
    return any(original.tobytes() != copy.tobytes() for original, copy in pairs)


def with_first_values(traced: Any) -> Any:
    """Makes what `trace` has just returned hold the copies, if a call has made any."""
    if (copy := _copies.get(traced.jaxpr)) is not None:
        traced._params = {**traced._params, "jaxpr": copy}
    return traced


def forget_conversion(array: np.ndarray) -> None:
    """Takes a NumPy array, or JAX's 32-bit copy of one. JAX will convert that array anew.

    Otherwise JAX hands out its copy for as long as that lives, even after the array has changed.
    What gtrees keeps lives longer than JAX's own traces do.
    """
    for reference in weakref.getweakrefs(array):
        _drop_conversion(reference)


def _find_callback() -> Any:
    """JAX's table of conversions refers weakly to both arrays, and ignores others' references."""
    original = np.zeros(1)
    copy = dtypes.canonicalize_value(original)
    (reference,) = weakref.getweakrefs(copy)
    return reference.__callback__


_drop_conversion = _find_callback()


def _map_tuple(change: Any, items: tuple[Any, ...]) -> tuple[Any, ...]:
    if _are_same(new := list(map(change, items)), items):
        return items
    return tuple(new) if type(items) is tuple else type(items)(*new)


def _are_same(new: Any, old: Any) -> bool:
    return all(map(operator.is_, new, old))


class _Copier:
    """Each method returns its argument itself unless that holds an array which could change."""

    def __init__(self, whole: Jaxpr) -> None:
        # JAX lowers an array or a jaxpr once, however often it appears. These are keyed by address.
        self._done: dict[int, Any] = {}
        self.from_numpy: list[tuple[np.ndarray, np.ndarray]] = []
        # JAX passes these to each call, so it too raises once they have been deleted.
        self._done |= {id(x): x for x in hoisted_constants(whole) if isinstance(x, jax.Array)}

    def jaxpr(self, closed: Any) -> Jaxpr:
        if closed in _unchanging:
            return closed
        if id(closed) not in self._done:
            self._done[id(closed)] = copy = self._copy_of_jaxpr(closed)
            if copy is closed:
                _unchanging.add(closed)
        return self._done[id(closed)]

    def _copy_of_jaxpr(self, closed: Any) -> Jaxpr:
        jaxpr, own = open_jaxpr(closed), getattr(closed, "consts", ())
        equations, outputs = list(map(self._equation, jaxpr.eqns)), self._atoms(jaxpr.outvars)
        consts = list(map(self._array, own))
        if _are_same(equations, jaxpr.eqns) and outputs is jaxpr.outvars and _are_same(consts, own):
            return closed
        # Naming the outputs would make JAX forget the names of the arguments.
        new = jaxpr.replace(eqns=equations, outvars=outputs, debug_info=jaxpr.debug_info)
        return closed.replace(jaxpr=new, consts=consts) if hasattr(closed, "consts") else new

    def _equation(self, equation: Any) -> Any:
        params = {name: self._param(value) for name, value in equation.params.items()}
        inputs = self._atoms(equation.invars)
        if inputs is equation.invars and _are_same(params.values(), equation.params.values()):
            return equation
        return equation.replace(invars=inputs, params=params)

    def _param(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return _map_tuple(self._param, value)
        return self.jaxpr(value) if isinstance(value, JAXPR_TYPES) else value

    def _atoms(self, atoms: Any) -> Any:
        new = [self._literal(each) if type(each) is Literal else each for each in atoms]
        return atoms if _are_same(new, atoms) else new

    def _literal(self, literal: Any) -> Any:
        copy = self._array(literal.val)
        return literal if copy is literal.val else Literal(copy, literal.aval)

    def _array(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = copy = _copy_of(value)
            if isinstance(value, np.ndarray):
                forget_conversion(value)
                if copy is not value:
                    self.from_numpy.append((value, copy))
        return self._done[id(value)]


def _copy_of(value: Any) -> Any:
    if type(value) is KeyArray:
        return map_key_data(_copy_on_device, value) if _is_readable(value._base_array) else value
    if not (_may_change(value) if isinstance(value, np.ndarray) else _is_readable(value)):
        return value
    with jax.transfer_guard_device_to_host("allow"):
        data = np.array(value, order="K")
    # A later trace on the copy must come to the same shardings.
    if not isinstance(value, np.ndarray) and is_one_device(value.sharding):
        return literals.TypedNdArray(data, jax.typeof(value))
    weak_type = getattr(value, "weak_type", False)
    return literals.TypedNdArray(data, plain_aval(data.shape, data.dtype, weak_type))


def _may_change(array: np.ndarray) -> bool:
    """Returns whether anyone but the jaxpr can reach the array's memory.

    JAX makes a view of each NumPy array, and the same of each number, which nobody else holds.
    """
    if array.dtype == jax.dtypes.float0 or not array.size:
        return False
    if type(array) is not literals.TypedNdArray:
        return True
    view: Any = array
    while isinstance(view.base, np.ndarray):
        if _holders_of_base(view) > _ONE_HOLDER:
            return True
        view = view.base
    return view.base is not None


def _holders_of_base(view: np.ndarray) -> int:
    return sys.getrefcount(view.base)


_ONE_HOLDER = _holders_of_base(np.zeros(1).view())


def _is_readable(value: Any) -> bool:
    if not is_concrete_array(value) or value.is_deleted():
        return False
    return value.is_fully_addressable and isinstance(value.dtype, np.dtype)


def _copy_on_device(data: Leaf) -> Leaf:
    with jax.transfer_guard("allow"), core.eval_context():
        if data.sharding.num_devices > 1:
            return data.copy()
        return copy_to_device(np.array(data), data.aval, data.sharding, data.committed)
