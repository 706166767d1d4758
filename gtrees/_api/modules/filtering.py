"""Runs a function whose arrays are traced, and whose other arguments and results are static."""

import functools
import inspect
import logging
import re
import reprlib
import types
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from ..._base import internals
from ..._base.filtered import Filtered, leaf_paths
from ..._base.libraries import equinox
from ..._base.types import Args, Kwargs, PyTree
from .. import precompile
from ..function import Function
from ..planner import Planner
from .wrapper import Titled, Wrapper

_DECORATOR = "gtrees.equinox.filter_jit"
_UNUSED_DONATIONS = ("ignore", re.compile("Some donated buffers were not usable"), Warning, None, 0)
_CALLBACK_FILTERS = logging.getLogger(equinox.CALLBACK_LOGGER).filters

# Wrappers of one function share their plans, as people write `filter_jit(model)(x)` in loops.
_of_functions: weakref.WeakKeyDictionary[Any, dict[Hashable, Function]]
_of_functions = weakref.WeakKeyDictionary()
_of_other_callables: dict[Hashable, Function] = {}


def forget_functions() -> None:
    """Makes later wrappers trace afresh. Those that exist keep their traces, as Equinox's do."""
    _of_functions.clear()
    _of_other_callables.clear()


def _unhush(filters: list[Any]) -> None:
    # The filters may have been reset meanwhile.
    if _UNUSED_DONATIONS in filters:
        filters.remove(_UNUSED_DONATIONS)


class _Filtering(Wrapper):
    """Calls a function of `Filtered` arguments, with Equinox's warnings and errors."""

    def __init__(self, function: Function, donate: str, error_type: type[Exception]) -> None:
        self._function, self._error_type = function, error_type
        self._keeps_first = donate.endswith("except-first")
        self._is_quiet = donate.startswith("all")

    def _call(self, arguments: Args) -> Any:
        counters = self._function._planner.counters
        fallbacks = counters.fallbacks
        filters = self._hush()
        _CALLBACK_FILTERS.append(equinox.is_worth_logging)
        try:
            result = self._function(*arguments)
            if counters.fallbacks != fallbacks:
                # Only what runs plain can call back into Python, and so fail one of its checks.
                leaves = jax.tree.leaves(result)
                jax.block_until_ready([x for x in leaves if internals.is_concrete_array(x)])
            return result.tree
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if (message := equinox.failed_check(error)) is None:
                raise
            raise self._error_type(message) from None
        finally:
            _CALLBACK_FILTERS.remove(equinox.is_worth_logging)
            _unhush(filters)

    def _hush(self) -> list[Any]:
        """Ignores the warning of unused donations, if asked to. Returns the list for `_unhush`.

        `warnings.catch_warnings` would undo what other threads do to the filters meanwhile, and
        take longer than the rest of a small call.
        """
        if not self._is_quiet:
            return []
        filters: Any = warnings.filters
        filters.insert(0, _UNUSED_DONATIONS)
        return filters

    def _filtered(self, args: Args, kwargs: Kwargs) -> Args:
        first, args = (Filtered(args[:1]), args[1:]) if self._keeps_first else (None, args)
        return first, Filtered(args), Filtered(kwargs) if kwargs else None


class FilterShortcut(_Filtering):
    """Takes the calls of Equinox's own wrappers of one function, while gtrees is installed.

    What it traces is `call`, the wrappers' own `__call__`. So Equinox decides what a call means,
    and the user's function is traced as often as it would be without gtrees.
    """

    def __init__(
        self, call: Callable[..., Any], inner: Function, donate: str, error_type: type[Exception]
    ) -> None:
        jitted = weakref.ref(inner)  # That holds this shortcut.

        def traced(parts: Filtered, first: Any, args: Filtered, kwargs: Any) -> Filtered:
            wrapper = equinox.wrapper_from(parts.tree, donate, jitted())
            return _apply(functools.partial(call, wrapper), first, args, kwargs)

        traced.__name__ = traced.__qualname__ = inner._planner.name
        adapter = Titled("eqx.filter_jit", acts_as_jax=True)
        planner = Planner(traced, _donation(donate != "none"), None, adapter)
        super().__init__(Function(planner), donate, error_type)

    def takes(self, args: Args) -> bool:
        """Only the wrapper knows which keyword is the first argument, which it may not donate."""
        return bool(args) or not self._keeps_first

    def __call__(self, parts: Any, args: Args, kwargs: Kwargs) -> Any:
        """`parts` are those of the callable, as the wrapper holds them."""
        return self._call((Filtered(parts), *self._filtered(args, kwargs)))


class FilterJit(_Filtering):
    """What `gtrees.equinox.filter_jit` returns. It is a pytree of the arrays of what it wraps.

    A failed check raises `error_type`, and `own` makes Equinox's own wrapper of a callable.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        donate: str,
        options: Kwargs,
        error_type: type[Exception],
        own: Callable[..., Any],
    ) -> None:
        super().__init__(_function_for(fun, donate != "none", options), donate, error_type)
        self._own = own
        self._plain, self._callable = (fun, None) if _is_plain(fun) else (None, Filtered(fun))
        for name in functools.WRAPPER_ASSIGNMENTS:
            if self._plain is not None and hasattr(fun, name):
                setattr(self, name, getattr(fun, name))

    @property
    def __wrapped__(self) -> Any:
        return self._plain if self._callable is None else self._callable.tree

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._arguments(args, kwargs))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else jax.tree_util.Partial(self, instance)

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Traces, compiles and captures for these arrays or `jax.ShapeDtypeStruct`s."""
        stand_ins = jax.tree.map(precompile.stand_in, (args, kwargs))
        filters = self._hush()
        try:
            self._function.precompile(*self._arguments(*stand_ins))
        finally:
            _unhush(filters)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._own(self.__wrapped__).lower(*args, **kwargs)

    def _arguments(self, args: Args, kwargs: Kwargs) -> Args:
        if self._keeps_first and not args:
            bound = inspect.signature(self.__wrapped__).bind(**kwargs)
            args, kwargs = bound.args, bound.kwargs
        return self._callable, *self._filtered(args, kwargs)


def _flatten(wrapper: FilterJit) -> tuple[Args, Hashable]:
    attributes = vars(wrapper).copy()
    return (attributes.pop("_callable"),), _Attributes(attributes)


class _Attributes(dict[str, Any]):
    """A wrapper's static attributes. Those that decide what a call does are compared."""

    def _key(self) -> Hashable:
        return self["_function"], self["_keeps_first"], self["_is_quiet"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attributes) and self._key() == other._key()

    def __hash__(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return hash(self._key())


def _unflatten(attributes: Any, children: Any) -> FilterJit:
    wrapper = FilterJit.__new__(FilterJit)
    vars(wrapper).update(attributes, _callable=children[0])
    return wrapper


jax.tree_util.register_pytree_node(FilterJit, _flatten, _unflatten)


def _is_plain(fun: Any) -> bool:
    """Whether it is a function. Any other callable may hold arrays, so it is an argument."""
    return type(fun) is types.FunctionType


def _function_for(fun: Any, donates: bool, options: Kwargs) -> Function:
    name = getattr(getattr(fun, "func", fun), "__name__", type(fun).__name__)
    table = _of_functions.setdefault(fun, {}) if _is_plain(fun) else _of_other_callables
    leaves, structure = jax.tree.flatten(options)
    if (key := (name, donates, structure, *leaves)) not in table:
        traced = _traced(name, weakref.ref(fun) if _is_plain(fun) else None)
        options = options | _donation(donates)
        table[key] = Function(Planner(traced, options, None, Titled(_DECORATOR)))
    return table[key]


def _donation(donates: bool) -> Kwargs:
    return {"donate_argnums": (0, 2, 3)} if donates else {}


def _apply(fun: Callable[..., PyTree], first: Any, args: Filtered, kwargs: Any) -> Filtered:
    positional = (first.tree if first else ()) + args.tree
    return Filtered(fun(*positional, **(kwargs.tree if kwargs else {})))


def _traced(name: str, plain: Callable[[], Any] | None) -> Callable[..., Filtered]:
    def traced(fun: Any, first: Any, args: Filtered, kwargs: Any) -> Filtered:
        for label, each in {"fun": fun, "first": first, "args": args, "kwargs": kwargs}.items():
            if each is not None:
                _check_hashes(name, label, each)
        return _apply(plain() if plain else fun.tree, first, args, kwargs)

    traced.__name__ = traced.__qualname__ = name
    return traced


def _check_hashes(name: str, label: str, argument: Filtered) -> None:
    """What has no hash can change in place, and its trace would then be out of date."""
    statics = argument.parts[1]
    for index, value in enumerate(statics.values):
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{_DECORATOR}({name}): {label}{leaf_paths(statics)[index]} is no array, so it is "
                f"static, but {reprlib.repr(value)} has no hash. Pass an array or a hashable value."
            ) from None
