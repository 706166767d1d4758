"""Runs a function of Flax's mutable objects as a function of their arrays.

The extension reads the arguments into a form and leaves. The traced function makes copies of the
objects from these, and lets Flax's own wrapper, without its `jax.jit`, call the user's function on
them. So Flax decides what a call means in each of its modes, and gtrees only repeats the outcome.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax

from ... import _ops
from ..._base import internals
from ..._base.config import config
from ..._base.libraries import flax
from ..._base.parameters import Parameters
from ..._base.types import Args, Jitted, Kwargs, Leaf, PyTree
from .. import precompile
from ..function import Function
from ..planner import Planner
from . import updates
from .forms import Copy, Form
from .unsharing import unshare
from .wrapper import Titled, Wrapper

_DECORATOR = "gtrees.nnx.jit"
_PLACING = ("in_shardings", "out_shardings", "device", "backend")
_SELECTING = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_COMPILING = ("keep_unused", "inline")
_CACHED = "it is called through nnx.cached_partial, and is faster without that"
_UNREADABLE = (
    "an argument holds what only Flax can check, such as a Ref or a class that overrides how Flax "
    "takes it apart"
)


class _OfForms(Titled):
    """The adapter of the function that takes a form and its leaves."""

    def leaf_names(self, names: Sequence[str], args: Args) -> Sequence[str]:
        return args[0].leaf_names if len(args[0].leaf_names) == len(names) else names


class _Intercepted(Exception):
    """Carries the arguments that Flax would have given to `jax.jit`."""


def _intercept(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Intercepted(args, kwargs)


class _Reading(Wrapper):
    """Reads the objects among a call's arguments, and calls a function of their arrays.

    That function traces `traced` on copies. `wrapper` is Flax's own for `fun` and `options`.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        wrapper: Any,
        options: Kwargs,
        traced: Callable[..., Any],
        adapter: _OfForms,
    ) -> None:
        self._options, self._refusal = options, _refusal_of(options)
        if self._refusal is None:
            self._pending_cache = flax.pending_cache()
            self._probe = flax.replace_jit(copy.copy(wrapper), lambda _: _intercept)
        selecting: Jitted = internals.jax_jit(fun, **self._some(_SELECTING))
        self._parameters = Parameters(selecting)
        self._latest: Form | None = None
        self._renews = self._refusal is None and flax.renews_every_array(wrapper)
        self._reader = _ops.ObjectReader(
            flax.object_layout_of,
            self._make_form,
            self._refusal is None and flax.is_in_graph_mode(wrapper),
            not adapter.acts_as_jax,
            self._parameters.positions,
            self._parameters.names,
            internals.donated_positions(selecting),
            internals.donated_names(selecting),
        )
        self._function = self._function_of_forms(selecting.__name__, traced, adapter)

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        refusal = self._refusal or (None if self._pending_cache() is None else _CACHED)
        read = None if refusal else self._reader.read(args, kwargs)
        if read is None or read[0].refusal:
            reason = read[0].refusal if read else refusal or _UNREADABLE
            return self._leave_to_flax(reason, args, kwargs)
        form, kept, donated, objects = read
        try:
            outcome = self._function(form, kept, donated)
        except updates.ChangesContainer:
            form.refusal = "it changes a list or a dictionary in place"
        else:
            self._reader.write(objects, outcome.indices, outcome.values)
            if self._renews and (shared := _ops.shared_leaves(kept, outcome.untouched)):
                unshare([(form.holders[i], kept[i]) for i in shared], objects)
            graph = outcome.graph
            return outcome.result if graph is None else updates.rebuild(outcome, graph, objects)
        return self._call(args, kwargs)

    def _leave_to_flax(self, reason: str, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def _some(self, names: Sequence[str]) -> Kwargs:
        return {name: self._options[name] for name in names if name in self._options}

    def _function_of_forms(
        self, name: str, traced: Callable[..., Any], adapter: _OfForms
    ) -> Function:
        parameters = self._parameters

        def of_forms(form: Form, kept: Args, donated: Args) -> updates.Outcome:
            return updates.observe(traced, Copy(form, parameters, kept, donated))

        of_forms.__name__ = of_forms.__qualname__ = name
        options = {"static_argnums": 0, "donate_argnums": 2, **self._some(_COMPILING)}
        return Function(Planner(of_forms, options, None, adapter))

    def _make_form(
        self, parts: Any, values: Any, args: Args, kwargs: Kwargs, kept: Args, donated: Args
    ) -> Form:
        self._reader.keep_latest(config.max_signatures - 1)
        form = Form(parts, values)
        form.refusal = self._disagreement(args, kwargs, kept + donated)
        if form.refusal is None:
            made = Copy(form, self._parameters, kept, donated)
            form.leaf_names, form.statics = [*made.leaf_names[0], *made.leaf_names[1]], made.statics
            form.holders = made.holders
            self._function._planner.adapter.cause = self._latest and form.difference_from(
                self._latest
            )
            self._latest = form
        return form

    def _disagreement(self, args: Args, kwargs: Kwargs, leaves: Sequence[Leaf]) -> str | None:
        """Says so if Flax would not trace the very leaves that the extension has found."""
        try:
            self._probe(*args, **kwargs)
        except _Intercepted as call:
            pure: tuple[Args, Kwargs] = call.args
        else:
            raise AssertionError("Flax has not called its jitted function")
        try:
            hash(tuple(self._parameters.named(*pure, static=True)))
        except TypeError:
            return "a static argument has no hash"
        traced: list[PyTree] = jax.tree.leaves(self._parameters.dynamic(*pure))
        return None if sorted(map(id, traced)) == sorted(map(id, leaves)) else _UNREADABLE


class ObjectShortcut(_Reading):
    """Takes the calls of one of Flax's own wrappers, while gtrees is installed.

    What it traces is `call`, the wrapper's own `__call__`, with the `jax.jit` inside. So every
    Variable that Flax would write is written, and the user's function is traced as often.
    """

    def __init__(self, call: Callable[..., Any], wrapper: Any, options: Kwargs) -> None:
        self._flax = functools.partial(call, wrapper)
        adapter = _OfForms("nnx.jit", acts_as_jax=True)
        super().__init__(flax.function_inside(wrapper), wrapper, options, self._flax, adapter)

    __call__ = _Reading._call

    def _leave_to_flax(self, reason: str, args: Args, kwargs: Kwargs) -> Any:
        """This is no fallback, as the `jax.jit` inside is gtrees' too."""
        return self._flax(*args, **kwargs)


class ObjectJit(_Reading):
    """What `gtrees.nnx.jit` returns. `flax_jit` is `nnx.jit`, and `options` are its keywords."""

    def __init__(
        self, fun: Callable[..., Any], flax_jit: Callable[..., Any], options: Kwargs
    ) -> None:
        # Flax reads its default modes as it decorates, so all of its wrappers are made now.
        self._flax, self._nested, inline = (flax_jit(fun, **options) for _ in range(3))
        functools.update_wrapper(self, fun, updated=())
        super().__init__(fun, self._flax, options, inline, _OfForms(_DECORATOR))
        if self._refusal is None:
            flax.replace_jit(inline, lambda pure: pure)
            flax.replace_jit(self._nested, self._under_transformations)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_tracing():
            return self._nested(*args, **kwargs)
        return self._call(args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> "ObjectJit":
        """A module that holds one can be copied, as if it held a function."""
        return self

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Traces, compiles and captures. Outside modules, arrays may be `jax.ShapeDtypeStruct`s."""
        read = None
        if self._refusal is None:
            dynamic = self._parameters.dynamic(args, kwargs)
            stand_ins = jax.tree.map(precompile.stand_in, dynamic, is_leaf=flax.is_object)
            read = self._reader.read(*self._parameters.replaced(args, kwargs, stand_ins))
        if read is None or read[0].refusal:
            self.lower(*args, **kwargs).compile()
        else:
            with contextlib.suppress(updates.ChangesContainer):  # The first call goes to Flax.
                self._function.precompile(*read[:3])

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._flax.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._flax.trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._flax.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        super().clear_cache()
        if self._refusal is None:
            self._reader.keep_latest(0)
            for wrapper in (self._flax, self._nested):
                flax.jit_inside(wrapper).clear_cache()

    def _leave_to_flax(self, reason: str, args: Args, kwargs: Kwargs) -> Any:
        self._function._planner.count_plain_call(reason)
        return self._flax(*args, **kwargs)

    def _under_transformations(self, pure: Callable[..., Any]) -> Function:
        """Unlike a `jax.jit`, this lets the function branch and draw inside another."""
        return Function(
            Planner(pure, self._some(_SELECTING + _COMPILING), None, Titled(_DECORATOR))
        )


def _refusal_of(options: Kwargs) -> str | None:
    if not flax.is_tested():
        return f"gtrees has been tested only with Flax {', '.join(flax.TESTED_VERSIONS)}"
    if jax.tree.leaves([options.get(name) for name in _PLACING]):
        return "shardings, a device or a backend were given"
    return None
