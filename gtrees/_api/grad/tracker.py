"""Keeps a compiled gradient equal to JAX's on every call, or tells the user why it cannot."""

import dataclasses
import sys
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import jax

from ... import _ops, _trace
from ..._base import internals
from ..._trace.requests import users_line
from . import expressions, leaks, numbers, observer, statics
from .audit import Traces
from .expressions import Choice, Recipe
from .variables import Fault, Variables

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# The keyword under which a call is passed what its recipe has computed.
_COMPUTED = "computed_on_host"
# What is kept about each signature is dropped past this many, together with the plans.
_MAX_SIGNATURES = 1024
_MAX_STATIC_OBJECTS = 64
_NO_RECIPE = Choice(Recipe()), ()
_flatten = jax.tree_util.default_registry.flatten  # This skips two Python frames on each call.
_MISSED = Fault(
    "it did something else than on an earlier call, though nothing that gtrees watches has "
    "changed, so earlier results may have been stale",
    "Pass what changes, such as a clock, a file or a library's setting, as an argument",
)
_UNOBSERVED = Fault(
    "a profiler and a debugger or coverage tool leave no way to see what it reads",
    "Turn one of them off",
)


class Ways(Protocol):
    """The ways in which a tracker can go on with a call."""

    def set_watch(self, watch: _ops.Watch, /) -> None: ...
    def drop_plans(self) -> None: ...
    def call_unwatched(self, args: Args, kwargs: Kwargs, /) -> Any:
        """Calls it without asking the watch."""

    def call_afresh(self, args: Args, kwargs: Kwargs, /) -> Any:
        """Calls it through a new trace, which finds the same executables but is not kept."""

    def call_uncompiled(self, args: Args, kwargs: Kwargs, problem: str, /) -> Any:
        """Counts a fallback, and calls JAX's own transformation."""


class _Restart(BaseException):
    """Ends a trace that has done nothing yet, and that a better recipe can replace."""


class _Knowledge:
    """What the traces since the last change have found out. It is dropped with the plans."""

    def __init__(self, fun: Any) -> None:
        self.variables = Variables(fun)
        self.traces = Traces()
        self.recipes: dict[Any, Recipe] = {}  # By the structure of the arguments.
        self.structures: set[Any] = set()
        self.static_objects: dict[int, Any] = {}
        self.is_audit_scheduled = False

    def is_full(self) -> bool:
        signatures = max(len(self.traces), len(self.structures))
        return signatures > _MAX_SIGNATURES or len(self.static_objects) > _MAX_STATIC_OBJECTS


@dataclasses.dataclass
class _Miss:
    """One call that is being traced."""

    known: _Knowledge
    leaves: list[Any]
    structure: Any
    is_audit: bool
    changed: str | None = None
    """The label of state that the function has changed."""
    fault: Fault | None = None
    has_effects: bool = False


class _Thread(threading.local):
    """The call that this thread is tracing."""

    miss: _Miss | None = None


_thread = _Thread()


class Tracker:
    """Follows what the traces of one gradient read and change, and decides when to trace again."""

    def __init__(
        self,
        title: str,
        fun: Any,
        direct: Callable[..., Any],
        argnums: Sequence[int] | None,
        warned: set[str],
    ) -> None:
        """`direct` is JAX's transformation of `fun`. It differentiates `argnums`, or all if None.

        `warned` has the problems that the user has heard of, and may be shared.
        """
        self.fault: Fault | None = None
        """Why every call is left to JAX."""
        self.has_changed_state = False
        """Whether the latest trace did."""
        self.cause: str | None = None
        """Why the plans were last dropped."""
        self._title, self._fun, self._direct = title, fun, direct
        self._argnums, self._warned = argnums, warned
        self._known: _Knowledge | None = None
        self._lock = threading.RLock()

    def forget(self, ways: Ways) -> None:
        with self._lock:
            ways.drop_plans()
            self._known = None
            watch = _ops.Watch()
            watch.is_always_due = self.fault is not None
            ways.set_watch(watch)

    # ---- Calls that the watch sends to Python

    def call(self, ways: Ways, args: Args, kwargs: Kwargs) -> Any:
        if self.fault:
            return ways.call_uncompiled(args, kwargs, self.fault.problem)
        known = self._known
        if known and (changes := known.variables.changes()):
            self.cause = f"`{changes[0].label}` changed"
            self.forget(ways)
        elif known:
            if known.recipes:
                leaves, structure = _flatten((args, kwargs))
                if recipe := known.recipes.get(structure):
                    kwargs = {**kwargs, _COMPUTED: recipe.prepare(leaves)}
            if known.variables.watch.take_audit() and not jax.config.jax_no_tracing:
                return self._audit(ways, known, args, kwargs)
        return ways.call_unwatched(args, kwargs)

    def _audit(self, ways: Ways, known: _Knowledge, args: Args, kwargs: Kwargs) -> Any:
        began = time.perf_counter()
        try:
            return ways.call_afresh(args, kwargs)
        finally:
            seconds = time.perf_counter() - began
            known.variables.watch.schedule_audit(seconds)
            _ops.Watch.charge_audit(seconds)

    def call_direct(self, args: Args, kwargs: Kwargs) -> Any:
        return self._direct(*args, **_given(kwargs))

    def for_signature(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments in a form that `jax.jit` takes. Raises for one that cannot be static.

        Numbers, NumPy's arrays and JAX's compute differently, so they do not share traces.
        """
        statics.check(self._title, args, kwargs)
        traced = self._differentiated(args)
        args = tuple(statics.wrap(x, i not in traced) for i, x in enumerate(args))
        return args, statics.wrap(kwargs, True)

    def _differentiated(self, args: Args) -> set[int]:
        if self._argnums is None:
            return set(range(len(args)))
        return {i % len(args) for i in self._argnums if args}

    # ---- Tracing

    def miss(
        self,
        ways: Ways,
        trace: Callable[[Args, Kwargs], Any],
        args: Args,
        kwargs: Kwargs,
        is_audit: bool,
    ) -> Any:
        """Wraps `trace`, which finishes a call on a new path by calling `run` once or more."""
        given = _given(kwargs)
        leaves, structure = jax.tree.flatten((args, given))
        miss = _Miss(self._knowledge(ways), leaves, structure, is_audit)
        self._add_roots(miss)
        outer, _thread.miss = _thread.miss, miss
        try:
            return trace(*statics.wrap((args, kwargs)))
        except _Restart:
            pass
        except Exception as error:
            if not self._recovers_from(error, miss, kwargs.get(_COMPUTED, _NO_RECIPE)[0].recipe):
                raise
        finally:
            _thread.miss = outer
            self._conclude(ways, miss)
        return self.call(ways, args, given)

    def _knowledge(self, ways: Ways) -> _Knowledge:
        with self._lock:
            if self._known is None:
                self._known = _Knowledge(self._fun)
                self._known.variables.watch.is_always_due = self.fault is not None
                ways.set_watch(self._known.variables.watch)
            return self._known

    def _add_roots(self, miss: _Miss) -> None:
        """Functions, classes and settings that are passed in have variables too."""
        known = miss.known
        roots = [x for x in miss.leaves if statics.is_static(x) and type(x) not in (str, bool)]
        known.static_objects.update({id(x): x for x in roots})
        roots += [x for x in miss.leaves if type(x) is str]
        if miss.structure not in known.structures:
            known.structures.add(miss.structure)
            roots += _node_data(miss.structure)
        known.variables.add_roots(roots)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The function that the branch tracer runs."""
        miss, trace, began = _thread.miss, internals.current_trace(), time.perf_counter()
        assert miss is not None
        if type(trace) is not _trace.BranchTrace:  # The call is past a limit, and runs eagerly.
            return statics.wrap(self.call_direct(*miss.structure.unflatten(miss.leaves)))
        variables = miss.known.variables
        choice, inputs = kwargs.pop(_COMPUTED, _NO_RECIPE)
        stand_ins = numbers.Numbers(trace, choice.recipe, inputs)
        args, kwargs = self._with_stand_ins(miss, stand_ins, choice.recipe, args, kwargs)
        variables.drawn_from()  # Draws between calls are not the function's.
        try:
            with observer.observing(variables.see, lambda: setattr(miss, "fault", _UNOBSERVED)):
                result = self._direct(*args, **kwargs)
            result = statics.wrap(jax.tree.map(numbers.plain, result))
        finally:
            self._look_for_changes(miss, trace)
            self._set_recipe(miss, stand_ins.recipe(), choice.recipe)
            stand_ins.close()
            miss.has_effects = trace.has_run_effects()
        if miss.changed or miss.fault or trace.is_eager:
            return result
        if stand_ins.is_complete:
            result = self._compare(miss, trace, choice, result)
            if not miss.known.is_audit_scheduled:
                miss.known.is_audit_scheduled = True
                variables.watch.schedule_audit(time.perf_counter() - began)
        elif stand_ins.recipe() is not choice.recipe and not miss.has_effects:
            raise _Restart
        return result

    def _with_stand_ins(
        self, miss: _Miss, stand_ins: numbers.Numbers, recipe: Recipe, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        traced, leaves = self._differentiated(args), jax.tree.leaves((args, kwargs))
        positions = [i for i, x in enumerate(args) for _ in jax.tree.leaves(x)]
        for index, value in enumerate(miss.leaves):
            is_traced = index < len(positions) and positions[index] in traced
            if expressions.is_host_data(value) and (
                not is_traced or expressions.leaf(index) in recipe.statics
            ):
                leaves[index] = stand_ins.stand_in(index, value, leaves[index])
        return miss.structure.unflatten(leaves)

    def _look_for_changes(self, miss: _Miss, trace: _trace.BranchTrace) -> None:
        def concrete(tracer: Any) -> Any:
            if type(tracer) is numbers.HostTracer:
                return numbers.read(tracer)
            is_own = type(tracer) is _trace.BranchTracer and tracer._trace is trace
            return trace.concrete(tracer) if is_own and trace.go_eager() else tracer

        variables = miss.known.variables
        changes = variables.changes()
        emptied = leaks.repair(variables, changes, concrete)
        miss.changed = changes[0].label if changes else None
        miss.fault = miss.fault or variables.gap
        if generator := variables.drawn_from():
            remedy = "Use gtrees.random, or pass the numbers in"
            miss.fault = Fault(f"`{generator}` gives something else on each use", remedy)
        elif emptied:
            remedy = "Make them under jax.ensure_compile_time_eval()"
            miss.fault = Fault(f"it keeps arrays in the cache of `{emptied}`", remedy)
        elif miss.changed and self.has_changed_state:
            # One change may only fill a cache or import a module.
            remedy = "Pass that state as an argument, and return its new value with has_aux"
            miss.fault = miss.fault or Fault(f"it changes `{miss.changed}`", remedy)
        if miss.changed or miss.fault:
            trace.keep_no_more_steps()
        if miss.fault:
            trace.go_eager()

    def _compare(self, miss: _Miss, trace: _trace.BranchTrace, choice: Choice, result: Any) -> Any:
        """Compares the run with earlier ones, and returns its result."""
        kinds = [(type(x), x) if statics.is_static(x) else statics.kind_of(x) for x in miss.leaves]
        signature: Hashable = trace.signature(), miss.structure, choice, *kinds
        steps = trace.summaries(result)
        if miss.known.traces.contradict(signature, steps):
            miss.fault = _MISSED
        elif not miss.is_audit:
            miss.known.traces.add(signature, steps, jax.tree.structure(result))
        elif (structure := miss.known.traces.structure_after(signature, steps)) is not None:
            # A new pullback would be a new type of pytree, and make whatever takes it compile.
            return statics.wrap(structure.unflatten(jax.tree.leaves(result)))
        return result

    def _set_recipe(self, miss: _Miss, recipe: Recipe, old: Recipe) -> None:
        if recipe is not old:
            miss.known.recipes[miss.structure] = recipe
            miss.known.variables.watch.is_always_due = True

    def _recovers_from(self, error: Exception, miss: _Miss, recipe: Recipe) -> bool:
        """Whether to start the call again, in a way that this error will not stop."""
        if isinstance(error, _trace.Impure):
            miss.fault = miss.fault or _MISSED
            return True
        is_loop = type(error) is ValueError and internals.Complaint.TRACED_BOUNDS.is_in(error)
        if not is_loop and not _trace.needs_values(error):
            return False
        if miss.fault:
            return True
        # JAX takes only a true `int` for such things as the bounds of a loop.
        integers = {expressions.leaf(i) for i, x in enumerate(miss.leaves) if type(x) is int}
        extended = recipe.extended((), integers)
        self._set_recipe(miss, extended, recipe)
        if extended is not recipe and (miss.has_effects or miss.changed):
            error.add_note(
                f"{self._title} traces an argument that is an int. If it must stay one, "
                "close over it or use functools.partial."
            )
            return False
        return extended is not recipe

    def _conclude(self, ways: Ways, miss: _Miss) -> None:
        self.has_changed_state = miss.changed is not None
        self.fault = self.fault or miss.fault
        if miss.changed:
            self.cause = f"it changed `{miss.changed}`"
        if miss.changed or miss.fault or miss.known.is_full():
            self.forget(ways)
        if miss.fault and miss.fault.problem not in self._warned:
            self._warned.add(miss.fault.problem)
            file, number, _ = users_line(sys._getframe())
            message = (
                f"{self._title}: {miss.fault.problem}. From now on it is traced on every call and "
                f"not compiled, which is as slow as JAX's own. {miss.fault.remedy}."
            )
            warnings.warn_explicit(message, UserWarning, file, number)


def _given(kwargs: Kwargs) -> Kwargs:
    """The keywords that the user has passed."""
    return {name: value for name, value in kwargs.items() if name != _COMPUTED}


def _node_data(structure: Any) -> Iterator[Any]:
    """The type and the metadata of each node of a pytree."""
    waiting = [structure]
    while waiting:
        node = waiting.pop()
        kind, data = node.node_data() or (None, None)
        if kind not in (None, tuple, list, dict):
            yield from (kind, data)
        waiting += node.children()
