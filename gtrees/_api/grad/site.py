"""Chooses the way for each call of the functions that have one code and one transformation."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from ... import _ops, _proof
from ..._base import forks, internals
from ..._base.config import config
from ..._base.types import Args, Kwargs, Leaf, PyTree
from .. import reset
from ..function import Function
from ..planner import Planner
from .actions import Unsupported
from .adapter import Apart, Transformation
from .agreement import agree
from .pullback import compile_pullback
from .tape import Tape
from .taping import Taping
from .work import Work, Works

Step = tuple[Callable[..., Any], Args, tuple[tuple[str, Any], ...]]
"""One of JAX's transformations, with the arguments that follow the function."""

_ROOTS = ("fun", "args", "kwargs")
_MAX_FORMS = 16
# After these first proofs, the calls between two proofs double, up to the next figure.
_FREE_PROOFS = 8
_LONGEST_WAIT = 4096
# A form that has served this many calls has paid for its proof and its trace.
_CALLS_THAT_PAY = 64
# After these first structures, a tape's must come this many times before it is compiled.
_FREE_COMPILES = 4
_CALLS_TO_COMPILE = 8
# After this many tapes in a row have given way, more and more calls go to JAX at once.
_FRUITLESS_TAPES = 32


class _Declined(Exception):
    """A form's function cannot make this call, as under `jax_debug_nans`."""


@dataclasses.dataclass(eq=False)
class _Entry:
    """A form that was proved."""

    form: _proof.Form
    function: Function | None = None
    """It is made when the form is first used, which may be only when it comes a second time."""
    references: list[Any] = dataclasses.field(default_factory=list)
    is_open: bool = False
    """Whether its function may serve calls."""


class Site(_ops.Site):
    """A call takes the first way that is open to it.

    1. A watch accepts it, and the function for that form runs. This is done in C++.
    2. It is proved pure now, which gives a new form. An installed one is confirmed against JAX.
    3. Its Python runs on a tape, and the compiled work is found by structure.
    4. JAX does the work.
    """

    def __init__(
        self, steps: tuple[Step, ...], code: Any, name: str, title: str, apart: Apart | None
    ) -> None:
        """With `apart`, it stands in for JAX's own transformation."""
        super().__init__()
        self.steps, self.code, self.name, self.title, self.apart = steps, code, name, title, apart
        self.is_vjp = steps[0][0].__name__ == "vjp"
        self.is_taped = True
        self._lock = forks.new_lock()
        self._entries: list[_Entry] = []
        self._works = Works()
        self._start_afresh()
        _sites.add(self)

    def _start_afresh(self) -> None:
        self._host, self._rules = _proof.HostValues(), _proof.PrimitiveRules()
        self._misses = self._proofs = self._next_proof = self._hits_at_proof = 0
        self._compiles = self._fruitless = self._next_tape = 0
        self._is_refuted = False
        self.heat: Any = None
        """What decides when an installed transformation is taken over."""

    def transform(self, fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        for transform, args, options in reversed(self.steps):
            fun = transform(fun, *args, **dict(options))
        return fun

    @functools.cached_property
    def function(self) -> Function:
        """It is never called, and holds the counters and the records of all the others."""
        return Function(self._planner(lambda: None, lambda: None, None))

    def _planner(
        self,
        direct: Callable[..., PyTree],
        traced: Callable[..., PyTree],
        twin: Planner | None,
        labels: Sequence[str] = (),
    ) -> Planner:
        direct.__name__ = direct.__qualname__ = self.name
        adapter = Transformation(self.title, direct, traced, self.apart is not None, labels)
        return Planner(direct, {}, None, adapter, twin)

    def compiled(self, pure: Callable[..., PyTree], is_forward: bool = True) -> Function:
        """Takes a function of arrays that has no effect and reads no variable."""

        def traced(*args: Any, **kwargs: Any) -> PyTree:
            return self._on_tracers(lambda: pure(*args, **kwargs), args, is_forward)

        return Function(self._planner(pure, traced, self.function._planner))

    def _on_tracers(
        self, run: Callable[[], PyTree], inputs: Sequence[Leaf], is_forward: bool = True
    ) -> PyTree:
        with self._rules.hearing():
            result = self.apart(run, inputs) if self.apart else run()
        if not (self.is_vjp and is_forward):
            return result
        backward = functools.partial(self.compiled, is_forward=False)
        return result[0], compile_pullback(result[1], backward), *result[2:]

    def forget(self, is_for_good: bool = False) -> None:
        self.forget_forms()
        self._works.clear()
        self._start_afresh()
        if is_for_good and "function" in vars(self):
            self.function._planner.shelf.clear()

    def forget_forms(self) -> None:
        for entry in list(self._entries):
            self._drop(entry)

    # ---- Calls

    def call(self, fun: Callable[..., PyTree], args: Args, kwargs: Kwargs) -> PyTree:
        """Makes a call that no watch has accepted."""
        if internals.is_tracing():
            return self.transform(fun)(*args, **kwargs)
        if reason := _reason_to_leave_all():
            return self._leave_to_jax(reason, fun, args, kwargs)
        if self._rules.have_changed():
            self.forget()
        self._misses += 1
        if (found := self.shortcut(fun, args, kwargs)) is None:
            return self._run_python(fun, args, kwargs)
        function, leaves = found
        try:
            result = function(*leaves)
        except Exception as error:
            failure = error
        else:
            return self._confirmed(function, result, fun, args, kwargs) if self.apart else result
        return self.call_again(function, failure, fun, args, kwargs)

    def _confirmed(
        self, function: Function, ours: PyTree, fun: Any, args: Args, kwargs: Kwargs
    ) -> PyTree:
        """JAX serves a form's first call, and the form serves later ones only if it has agreed.

        So far only copies have run, so any effect happens once. JAX has compiled its operations
        before an installed transformation is taken over, which is what makes this cheap.
        """
        try:
            theirs = self.transform(fun)(*args, **kwargs)
        except Exception:
            self._refute(function)
            raise
        # A pullback's residuals are its own affair.
        if agree(*((x[0], x[2:]) if self.is_vjp else x for x in (ours, theirs))):
            self._open(self._entry_of(function))
        else:
            self._refute(function)
        return theirs

    def _refute(self, function: Function) -> None:
        """Ends all proofs, as another form could agree by chance."""
        self._is_refuted = True
        self._give_up(function, "its trace has given other results than its Python")
        self.forget_forms()

    def call_again(
        self, function: Any, error: Exception, fun: Any, args: Args, kwargs: Kwargs
    ) -> PyTree:
        """Only copies have run, so the call starts again as if nothing had happened."""
        _drop_frames(error)
        if isinstance(error, _Declined):
            return self.transform(fun)(*args, **kwargs)
        if self.learn(function, error):
            return self.call(fun, args, kwargs)
        result = self._run_python(fun, args, kwargs)
        # If JAX had raised too, the fault would lie with this call, and not with its form.
        self._give_up(function, f"tracing it raised {type(error).__name__}: {error}")
        return result

    def learn(self, function: Function, error: Exception) -> bool:
        """Hears what a form's function has raised. Returns whether another form can do better."""
        if isinstance(error, _proof.NeedsValue):
            self._host.needed.add(error.label)
            self._drop(self._entry_of(function))
            self._proofs, self._next_proof = self._proofs - 1, 0
            return True
        if isinstance(error, (_proof.Unproved, _proof.GaveUp)):
            self._give_up(function, str(error))
        return False

    def _leave_to_jax(self, reason: str, fun: Any, args: Args, kwargs: Kwargs) -> PyTree:
        self.function._planner.count_plain_call(reason)
        return self.transform(fun)(*args, **kwargs)

    # ---- Forms

    def shortcut(
        self, fun: Any, args: Args, kwargs: Kwargs, is_ahead: bool = False
    ) -> tuple[Function, Sequence[Leaf]] | None:
        """Returns the function for the call's form and its arguments, if there is such a form."""
        roots = fun, args, kwargs
        for entry in list(self._entries):
            if (is_ahead or not entry.is_open) and (leaves := entry.form.read(roots)) is not None:
                return self._use(entry), leaves
        if not (is_ahead or self._may_prove()):
            return None
        try:
            form = _proof.prove(roots, _ROOTS, self._host, self._rules)
            if form.has_rules and self.is_vjp:
                raise _proof.Unproved("has a derivative rule, which a pullback runs later")
        except _proof.Unproved as error:
            self._give_up(None, str(error))
            return None
        entry = self._add_entry(form, roots)
        is_trusted = is_ahead or (self.apart is None and self._proofs <= _FREE_PROOFS)
        leaves = form.read(roots) if is_trusted else None
        return None if leaves is None else (self._use(entry), leaves)

    def _may_prove(self) -> bool:
        hits = self.function._planner.counters.calls - self._misses
        if hits - self._hits_at_proof >= _CALLS_THAT_PAY:
            self._proofs = self._next_proof = 0
        if self._is_refuted or self._misses < self._next_proof:
            return False
        self._hits_at_proof = hits
        self._wait(1)
        return True

    def _wait(self, proofs: int) -> None:
        self._proofs += proofs
        wait = min(1 << max(self._proofs - _FREE_PROOFS, 0), _LONGEST_WAIT)
        self._next_proof = self._misses + wait

    def _give_up(self, function: Function | None, reason: str) -> None:
        entry = function and self._entry_of(function)
        if entry or function is None:
            self._drop(entry)
            self._wait(_FREE_PROOFS // 2)
            self._note(f"not proved pure, so its Python runs on every call: {reason}")

    def _note(self, text: str | None) -> None:
        self.function._planner.adapter.note = text

    def _add_entry(self, form: _proof.Form, roots: Sequence[Any]) -> _Entry:
        entry = _Entry(form)
        self._drop_with(entry, [each() for each in form.needs])
        with self._lock:
            if self._entries:
                form.cause = self._entries[-1].form.difference(roots)
            for old in list(self._entries):
                if old.form.is_outdated_by(form) or len(self._entries) >= _MAX_FORMS:
                    self._drop(old)
            self._entries.append(entry)
        return entry

    def _drop_with(self, entry: _Entry, objects: Sequence[Any]) -> None:
        """Drops the entry once one of the objects is gone."""
        gone = functools.partial(_drop_entry, weakref.ref(self), weakref.ref(entry))
        entry.references += [weakref.ref(each, gone) for each in objects]

    def _use(self, entry: _Entry) -> Function:
        with self._lock:
            if entry.function is None:
                entry.function = self._function_of(entry.form)
                self._note(None)
            if self.apart is None:
                self._open(entry)
            return entry.function

    def _open(self, entry: _Entry | None) -> None:
        with self._lock:
            if entry and entry.function and not entry.is_open and entry in self._entries:
                entry.is_open = True
                self._add(entry.form.watch, entry.function)

    def _function_of(self, form: _proof.Form) -> Function:
        def use(fun: Any, args: Args, kwargs: Kwargs) -> PyTree:
            return self.transform(fun)(*args, **kwargs)

        def traced(*tracers: Leaf) -> PyTree:
            for entry in list(self._entries):
                if entry.form is form:
                    self._drop_with(entry, form.lenders())
            return form.trace(
                lambda *roots: self._on_tracers(lambda: use(*roots), tracers), tracers
            )

        def direct(*leaves: Leaf) -> NoReturn:
            # The call may take a path that no trace has checked, and a write to a copy is lost.
            raise _Declined

        planner = self._planner(direct, traced, self.function._planner, form.labels)
        planner.adapter.cause = form.cause
        return Function(planner)

    def _entry_of(self, function: Function) -> _Entry | None:
        return next((each for each in list(self._entries) if each.function is function), None)

    def _drop(self, entry: _Entry | None) -> None:
        with self._lock:
            if entry in self._entries:
                self._entries.remove(entry)
                if entry.function is not None:
                    self._remove(entry.function)
                    entry.function._planner.drop_plans()

    # ---- Tapes

    def _run_python(self, fun: Callable[..., PyTree], args: Args, kwargs: Kwargs) -> PyTree:
        if not self.is_taped:
            return self.transform(fun)(*args, **kwargs)
        if self._misses < self._next_tape or internals.checks_leaks():
            reason = "its latest calls could not be compiled"
            return self._leave_to_jax(reason, fun, args, kwargs)
        taping = Taping(self.transform, fun, args, kwargs)
        result = taping.run(self._choose, self.compiled)
        self._fruitless = self._fruitless + 1 if taping.reason else 0
        if taping.reason:
            wait = 1 << min(max(self._fruitless - _FRUITLESS_TAPES, 0), _LONGEST_WAIT.bit_length())
            self._next_tape = self._misses + wait
            self.function._planner.count_plain_call(taping.reason)
        return result

    def _choose(self, key: Hashable, tape: Tape) -> Work:
        if self.is_vjp and tape.proofs:
            raise Unsupported("it has a derivative rule, which a pullback runs later")
        work = self._works.find(key)
        if work.refusal:
            raise Unsupported(work.refusal)
        if not work.is_compiled:
            # A function that branches may never come this way again.
            is_free = self._compiles < _FREE_COMPILES and self.apart is None
            if work.calls < (1 + tape.has_branched if is_free else _CALLS_TO_COMPILE):
                raise Unsupported("its operations had not yet come often enough to be compiled")
            self._compiles += 1
        return work


def _drop_frames(error: BaseException | None) -> None:
    """Ends the cycles through which an error would keep the caller's functions alive.

    JAX keeps its trace of a function for as long, and with that its 32-bit copy of any NumPy array
    in the closure. It would go on using that copy after the array has changed.
    """
    while error is not None:
        internals.release_failed_traces(error)
        error = error.with_traceback(None).__context__


def _reason_to_leave_all() -> str | None:
    if config.capture == "never":
        return "gtrees.config.capture is 'never'"
    if forks.is_stranded():
        return forks.REASON
    setting = internals.setting_that_needs_jax()
    return setting and f"{setting} is set"


def _drop_entry(site: Callable[[], Any], entry: weakref.ref[_Entry], _: object) -> None:
    if (found := site()) is not None:
        found._drop(entry())


_sites: weakref.WeakSet[Site] = weakref.WeakSet()


def _forget_all() -> None:
    for site in list(_sites):
        site.forget()


def _forget_forms(_: object) -> None:
    """A form may have been traced through a function of which JAX has now forgotten its trace."""
    for site in list(_sites):
        site.forget_forms()


reset.caches.append(_forget_all)
internals.on_clear_cache(_forget_forms)
