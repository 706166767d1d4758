"""Makes a `Function` of one of JAX's transformations, through an adapter for gradients."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ... import _ops
from ..._base.array import HOST_TYPES
from ..._base.config import refuse_if_strict
from ..._base.stats import Tally
from ..._base.types import Args, Kwargs, Leaf, PyTree
from ..._compile import Shelf
from .. import reset
from ..adapter import Adapter, Call
from ..function import Function
from ..planner import Planner
from .names import code_owner
from .tracker import Tracker

_MAX_CODES_WARNED_OF = 128

Grow = Callable[[Tally, Args, Kwargs], PyTree]


def code_of(fun: Any) -> Hashable:
    owner = code_owner(fun)
    return getattr(owner, "__code__", owner)


@functools.lru_cache(maxsize=_MAX_CODES_WARNED_OF)
def _warned(code: Hashable) -> set[str]:
    """Returns the problems that the user has heard of, for all functions with this code."""
    return set()


_shelf_of = functools.lru_cache(maxsize=128)(lambda code: Shelf())
reset.caches.append(_warned.cache_clear)


class Gradient(Adapter):
    """Runs `direct`, which is JAX's transformation of `fun`, on the branch tracer.

    That passes closed-over arrays in as arguments, and finds a program by its operations. So
    tracing again need not compile again. For a backward pass `fun` is None.
    """

    others_are_static = True

    def __init__(
        self,
        title: str,
        fun: Any,
        direct: Callable[..., Any],
        argnums: Sequence[int] | None,
        code: Hashable,
    ) -> None:
        self.tracker = Tracker(title, fun, direct, argnums, _warned(code))
        self.code, self._title = code, title
        self.direct = functools.partial(_call_direct, self.tracker)
        self.made_from: tuple[Any, ...] = ()
        """JAX's transformation, its settings and its options."""
        self.made_by: tuple[Callable[..., Any], Args] | None = None
        self.on_trace: Callable[[], None] | None = None

    @property
    def how(self) -> Hashable:
        transform, settings, options = self.made_from
        return transform, settings, *options.items()

    @property
    def cause(self) -> str | None:
        return self.tracker.cause

    @cause.setter
    def cause(self, cause: str | None) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self.tracker.cause = cause

    def title(self, fun: Callable[..., Any]) -> str:
        return self._title

    def shelf_for(self, fun: Callable[..., Any]) -> Shelf:
        return _shelf_of(self.code)

    def for_tracer(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        return functools.update_wrapper(functools.partial(self.tracker.run), fun, updated=())

    def for_signature(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return self.tracker.for_signature(args, kwargs)

    def stays_on_host(self, leaf: Leaf) -> bool:
        """Arithmetic on these is Python's or NumPy's, and differs from JAX's."""
        if isinstance(leaf, np.ndarray):
            return jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype
        return isinstance(leaf, HOST_TYPES)

    def intercept(self, call: Call, args: Args, kwargs: Kwargs) -> PyTree:
        return self.tracker.call(_Ways(*call), args, kwargs)

    def grow(self, call: Call, grow: Grow, args: Args, kwargs: Kwargs, tally: Tally) -> PyTree:
        if self.on_trace is not None:
            self.on_trace()
        trace = functools.partial(grow, tally)
        return self.tracker.miss(_Ways(*call), trace, args, kwargs, is_audit=False)

    def forget(self, planner: Planner, is_for_good: bool) -> None:
        if is_for_good:
            self.tracker.fault, self.tracker.has_changed_state = None, False
            _warned(self.code).clear()
        self.tracker.forget(_Ways(planner, _no_call))

    def recreate(self) -> tuple[Callable[..., Any], Args] | None:
        return self.made_by


def _call_direct(tracker: Tracker, /, *args: Any, **kwargs: Any) -> PyTree:
    return tracker.call_direct(args, kwargs)


def _no_call(args: Args, kwargs: Kwargs) -> PyTree:
    raise AssertionError("no call is under way")


@dataclasses.dataclass(slots=True)
class _Ways:
    """The ways in which the tracker can go on with one call."""

    planner: Planner
    run: Callable[[Args, Kwargs], PyTree]
    is_ahead: bool = False

    def set_watch(self, watch: _ops.Watch) -> None:
        self.planner.set_watch(watch)

    def drop_plans(self) -> None:
        self.planner.drop_plans()

    def call_unwatched(self, args: Args, kwargs: Kwargs) -> PyTree:
        return self.run(args, kwargs)

    def call_afresh(self, args: Args, kwargs: Kwargs) -> PyTree:
        if self.is_ahead:
            return self.run(args, kwargs)
        own = self.planner
        twin = Planner(own.fun, {}, None, _Audit(self), own.counters)
        twin.name = own.name  # It is a part of what programs and earlier traces are found by.
        return Function(twin)._call_unwatched(args, kwargs)

    def call_uncompiled(self, args: Args, kwargs: Kwargs, problem: str) -> PyTree:
        planner = self.planner
        if self.is_ahead:
            refuse_if_strict(planner.name, problem)
            raise TypeError(f"{planner.adapter.title(planner.fun)} is never compiled: {problem}.")
        planner.count_plain_call(problem)
        return planner.fun(*args, **kwargs)


class _Audit(Gradient):
    """Traces one call of a gradient again, and leaves that gradient's own plans as they are."""

    def __init__(self, original: _Ways) -> None:
        vars(self).update(vars(original.planner.adapter))
        self._original = original

    def grow(self, call: Call, grow: Grow, args: Args, kwargs: Kwargs, tally: Tally) -> PyTree:
        # The count of traces should not depend on the clock, as audits do.
        trace = functools.partial(grow, tally.without("traces"))
        return self.tracker.miss(self._original, trace, args, kwargs, is_audit=True)

    def forget(self, planner: Planner, is_for_good: bool) -> None:
        planner.drop_plans()


def adapter_of(function: Function) -> Gradient:
    adapter = function._planner.adapter
    assert isinstance(adapter, Gradient)
    return adapter


def compiled(direct: Callable[..., Any], adapter: Gradient) -> Function:
    return Function(Planner(direct, {}, None, adapter))
