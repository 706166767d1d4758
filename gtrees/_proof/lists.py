"""What is known to be safe: opcodes, attributes, builtins, kinds of value and parts of libraries.

Whatever is missing here costs speed and never a value. Add a thing only if its result depends on
its arguments alone, and if it can change nothing but a list, a dictionary or a NumPy array that it
is given. One that can change those belongs among the `WRITERS` too.

JAX's private names go in _base/internals/purity.py, and other libraries' in _base/libraries/. Add
each new thing to tests/transformations/ingredients.py too.
"""

import abc
import argparse
import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .. import _ops
from .._base import internals, libraries
from .._base.owners import Owner, owner_of_file
from .._base.stand_ins import original_of


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These are the names in Python 3.11 to 3.15. code.py has further rules for a few of them.
OPCODES = _words("""
    BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET
    BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_KW COMPARE_OP
    CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_FAST DELETE_SUBSCR DICT_MERGE DICT_UPDATE
    END_FOR EXTENDED_ARG FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_ITER IS_OP
    JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP
    KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_ATTR LOAD_CLOSURE
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_GLOBAL LOAD_METHOD
    LOAD_SMALL_INT LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD NOP NOT_TAKEN POP_ITER
    POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE
    POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PRECALL PUSH_NULL RAISE_VARARGS RERAISE RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_ATTR
    STORE_DEREF STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_SLICE STORE_SUBSCR SWAP
    TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE
    YIELD_VALUE
""")

# Code may use these attributes of any value that it has, besides those of its own objects.
ATTRIBUTES = _words("""
    T all any argmax argmin argsort astype at choose clip conj conjugate copy cumprod cumsum
    diagonal dot dtype flatten imag item itemsize mT max mean min nbytes ndim nonzero prod ptp ravel
    real repeat reshape round searchsorted shape size sort squeeze std sum swapaxes take tolist
    trace transpose var
    add apply divide get mul multiply power set subtract accumulate outer reduce
    eps tiny bits U S Vh Q R eigenvalues eigenvectors sign logabsdet x fun num_leaves unflatten
    append count extend index insert items keys pop reverse setdefault update values start step stop
    endswith join lower replace split startswith strip upper name value _asdict _fields _replace
    defjvp defjvps defvjp bernoulli categorical integers key normal uniform
    attend get_value has_rng has_variable init initialize_carry is_initializing
    is_mutable_collection make_rng param sow unfreeze variable
""")

WRITERS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["append", "extend", "insert", "reverse"], (list,)),
    **dict.fromkeys(["setdefault", "update"], (dict,)),
    **dict.fromkeys(["+=", "*=", "sort"], (list, np.ndarray)),
    "pop": (list, dict),
    "|=": (dict, np.ndarray),
    "[]=": (list, dict, np.ndarray),
    "out": (np.ndarray,),
    **dict.fromkeys(["defjvp", "defjvps", "defvjp"], tuple(internals.RULE_ATTRIBUTES)),
}
"""For each attribute, operator or keyword that changes an object in place, what it can change."""

_BUILTINS = """
    abs all any bool callable complex dict divmod enumerate filter float frozenset int isinstance
    issubclass iter len list map max min next pow range reversed round set slice sorted sum super
    tuple zip
"""
FORMATTERS = (format, repr, str)
_NUMPY = """
    all any arange argmax argmin argsort array asarray broadcast_to clip concatenate cumprod cumsum
    diag diff dot dtype expand_dims eye finfo full hstack identity iinfo linspace max mean meshgrid
    min ndarray ndim ones ones_like outer prod repeat reshape shape size squeeze stack std sum tile
    transpose tri tril triu var vstack where zeros zeros_like
"""
_OTHERS: dict[types.ModuleType, str] = {
    builtins: _BUILTINS,
    np: _NUMPY,
    math: " ".join(name for name in vars(math) if name[0] != "_"),
    operator: "add and_ eq ge getitem gt index le lt matmul mul ne neg or_ pow sub truediv",
    itertools: "accumulate chain combinations islice pairwise permutations product repeat",
    functools: "partial reduce",
    dataclasses: "replace",
    jax: "Array ShapeDtypeStruct",
    jax.tree_util: "Partial",
}
_PURE_OBJECTS = [
    *(vars(module)[name] for module, names in _OTHERS.items() for name in names.split()),
    *(*FORMATTERS, *internals.PURE_CONSTANTS, None, ..., NotImplemented),
]
PURE_ADDRESSES = set(map(id, _PURE_OBJECTS))

_OWN_NAMES = {
    "gtrees._api.grad": "grad value_and_grad vjp with_pullback",
    "gtrees._eager.transformations": "_with_shortcut",
    "gtrees.random": "Generator",
}
_DRAWS = _words("bernoulli categorical integers key normal uniform")

# Nothing that code can do with an instance of one of these tells it from an equal one.
_CONSTANT_TYPES = (bool, int, str, bytes, float, object, jax.Device, internals.KeyImpl, TypeVar)
_ENUM_RECORDS = _words("_boundary_ _member_type_ _new_member_ _value_repr_")
INERT_MODULES = _words("abc collections.abc typing")
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
DESCRIPTORS = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(vars(abc.ABC)["_abc_impl"])),
    type(vars(collections.namedtuple("Row", "field"))["field"]),
)

# The listed libraries are made of these packages, and use the functions and classes of a few more.
HOMES = _words("dataclasses equinox flax gtrees jax jaxlib jaxtyping optax typing")
CODE_HOMES = HOMES | _words("""
    builtins collections ml_dtypes numpy opt_einsum scipy typing_extensions wadler_lindig
""")


class Record(NamedTuple):
    """A type that is nothing but some attributes."""

    names: tuple[str, ...]
    make: Callable[..., Any] | None = None
    """It takes their values. Without it, instances are never copied."""
    caches: bool = False
    """Whether JAX remembers traces for an instance, and for what is passed to one."""


def _partial(kind: type) -> Record:
    return Record(("func", "args", "keywords"), lambda f, args, named: kind(f, *args, **named))


RECORDS: dict[type, Record] = {
    **{kind: _partial(kind) for kind in (functools.partial, jax.tree_util.Partial)},
    **{kind: Record(names) for kind, names in internals.RULE_ATTRIBUTES.items()},
    **dict.fromkeys([classmethod, staticmethod], Record(("__func__",))),
    property: Record(("fget", "fset")),
    range: Record(("start", "stop", "step"), range),
    slice: Record(("start", "stop", "step"), slice),
    types.MethodType: Record(("__func__", "__self__"), types.MethodType),
    internals.JittedType: Record(internals.JITTED_ATTRIBUTES, caches=True),
    internals.KeyArray: Record(
        internals.KEY_ATTRIBUTES, lambda impl, data: jax.random.wrap_key_data(data, impl=impl)
    ),
}
"""The layers above add their own types of function."""


def is_constant(value: Any) -> bool:
    """Returns whether the value can never change, and can change nothing itself."""
    kind = type(value)
    if kind in _CONSTANT_TYPES or id(value) in PURE_ADDRESSES or issubclass(kind, np.dtype):
        return True
    if kind is np.ufunc or kind is jnp.ufunc:
        home = np if kind is np.ufunc else jnp
        return original_of(vars(home).get(value.__name__)) is value
    if kind is types.MethodType and issubclass(type(value.__self__), _ops.Generator):
        return is_listed(value.__func__) and value.__name__ in _DRAWS
    if issubclass(kind, enum.Enum):
        return is_constant(kind)
    if issubclass(kind, type):
        return _is_constant_class(value)
    if kind is frozenset:
        return all(map(is_constant, value))
    return issubclass(kind, _ops.Generator) and kind.__module__ == "gtrees.random"


def _is_constant_class(cls: Any) -> bool:
    if issubclass(cls, enum.Enum):
        is_bare = type(cls) is enum.EnumMeta and _is_bare_enum(cls)
        return is_bare and all(is_constant(each.value) for each in cls.__members__.values())
    if issubclass(cls, BaseException):
        return vars(builtins).get(cls.__name__) is cls
    is_scalar = issubclass(cls, np.generic) and cls.__module__ in ("numpy", "ml_dtypes")
    return is_scalar or type(cls) is internals.ScalarType


def _is_bare_enum(cls: Any) -> bool:
    """Returns whether it holds nothing but its members and what `enum` has given it."""
    for name, value in (item for each in enum_bases(cls) for item in vars(each).items()):
        function = getattr(value, "__func__", value)
        is_enums = getattr(function, "__globals__", None) is vars(enum) or name in _ENUM_RECORDS
        is_enums |= any(value is getattr(each, name, None) for each in (object, int, str, float))
        is_enums |= type(value) in DESCRIPTORS or not is_code(value)
        if name not in cls.__members__ and not (is_enums and name[0] == name[-1] == "_"):
            return False
    # The names that `enum` itself gives to a member also end in an underscore.
    return all(name[0] == name[-1] == "_" for each in cls for name in vars(each))


def enum_bases(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if each.__module__ not in ("builtins", "enum")]


def is_sentinel(value: Any) -> bool:
    """Returns whether it is a part of a generated constructor that no new object gets."""
    name = f"{type(value).__module__}.{type(value).__name__}"
    return value is object or name.startswith(("dataclasses._", "flax.linen.module._Sentinel"))


def is_code(member: Any) -> bool:
    return callable(member) or hasattr(type(member), "__get__")


def full_name(function: types.FunctionType) -> str:
    """Goes by the code, as a wrapper takes the name of what it wraps."""
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


def is_listed(function: Any) -> bool:
    """Returns whether a library's function is pure, provided that all in its closure is."""
    if type(function) is not types.FunctionType:
        return False
    code = function.__code__
    module, name = function.__globals__.get("__name__"), code.co_qualname.partition(".")[0]
    return owner_of_file(code.co_filename) is not Owner.USER and _has_entry(str(module), name)


def is_listed_class(cls: type) -> bool:
    return _has_entry(str(cls.__module__), cls.__qualname__.partition(".")[0])


def is_frozen_mapping(cls: type) -> bool:
    return issubclass(cls, Mapping) and cls.__hash__ is not None and is_listed_class(cls)


def _has_entry(module: str, name: str) -> bool:
    """Takes the name of a function or a class at the top level of a module."""
    if not libraries.lists_hold_for(module):
        return False
    for names in (internals.PURE_NAMES, _OWN_NAMES, libraries.pure_names()):
        if module in names:
            return name in names[module].split()
    packages = internals.PURE_PACKAGES | libraries.pure_packages()
    while module and module not in packages:
        module = module.rpartition(".")[0]
    return bool(module) and name not in packages[module].split()


def fixed_parts(value: Any) -> list[Any] | None:
    """Returns all that a value is made of, if that is only constants and JAX's pure functions."""
    parts, waiting = {}, [value]
    while waiting:
        part = original_of(waiting.pop())
        kind = type(part)
        if id(part) in parts:
            continue
        parts[id(part)] = part
        if is_listed(part) and owner_of_file(part.__code__.co_filename) is Owner.JAX:
            waiting += closure_of(part).values()
        elif kind is internals.JittedType or kind in internals.RULE_ATTRIBUTES:
            waiting += [getattr(part, name) for name in RECORDS[kind].names]
        elif kind in (tuple, frozenset):
            waiting += part
        elif not is_constant(part):
            return None
    return list(parts.values())


def other_attributes(value: Any) -> set[str]:
    """Returns the names in an object's dictionary, apart from those that make it a record."""
    record = RECORDS.get(type(value), Record(()))
    return getattr(value, "__dict__", {}).keys() - set(record.names)


def defaults_of(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Returns the variables that have a value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found
