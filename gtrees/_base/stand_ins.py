"""Makes what replaces a module's function pass for that function in everything but a call."""

import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import Any

_own = object.__getattribute__

# The keys are the addresses of the originals, which the stand-ins keep alive.
_in_place: dict[int, "StandIn"] = {}


class StandIn:
    """Has the original's attributes, class and hash, and pickles by its public name."""

    __slots__ = ()
    _OWN_NAMES = frozenset({"_original", "_path", "__call__", "__reduce__", "__reduce_ex__"})

    _original: Any
    _path: str

    def __getattribute__(self, name: str) -> Any:
        if name in type(self)._OWN_NAMES:
            return _own(self, name)
        original = _own(self, "_original")
        if name == "__signature__" and not (inspect.isroutine(original) or hasattr(original, name)):
            return inspect.signature(original)  # `inspect` would look at this type's `__call__`.
        return getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in type(self)._OWN_NAMES:
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return self._original == original_of(other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


class _Calling(StandIn):
    """Stands in by calling any other function, with no frame in between."""

    __slots__ = ("__call__", "__weakref__", "_original", "_path")

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        self._original, self.__call__ = original, replacement

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._original), "__get__")
        return types.MethodType(self, instance) if binds else self


def place(module: types.ModuleType, name: str, replacement: Any) -> Any:
    """Returns what to put in the module. All names of one function get the same object."""
    original = original_of(vars(module)[name])
    if id(original) not in _in_place:
        is_one = isinstance(replacement, StandIn)
        stand_in = _in_place[id(original)] = (
            replacement if is_one else _Calling(original, replacement)
        )
        stand_in._path = f"{module.__name__}:{name}"
    return _in_place[id(original)]


def forget() -> None:
    """Hears that the originals are back in their places."""
    _in_place.clear()


def original_of(value: Any) -> Any:
    return value._original if issubclass(type(value), StandIn) else value


def dumping_originals(represent: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method with which PyYAML writes an object, as that goes by the exact type."""

    @functools.wraps(represent)
    def represent_data(self: Any, data: Any) -> Any:
        return represent(self, original_of(data))

    return represent_data


def loading_stand_ins(find: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method with which PyYAML looks a function up in the module that defines it."""

    @functools.wraps(find)
    def find_python_name(*args: Any, **kwargs: Any) -> Any:
        found = find(*args, **kwargs)
        return _in_place.get(id(found), found)

    return find_python_name
