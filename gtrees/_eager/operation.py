"""A function of JAX's whose hot calls are launches. Calls go to ops/python/call/operation.cc."""

import functools
from collections.abc import Callable

from .. import _ops
from .._api import reset
from .._api.report.causes import Cause
from .._api.report.lines import Notes, ledger
from .._base import forks, hooks, internals
from .._base.config import config
from .._base.stand_ins import StandIn
from .._base.types import Args, Kwargs, PyTree
from .._compile import costs
from . import capture, last_run, misses, overflow


class Operation(_ops.Operation):
    """Leaves calls to `original`, until those of one kind have cost as much as a compile.

    With `is_method`, the original's first argument is made one of JAX's own arrays. For the other
    arguments see `capture.Definition`.
    """

    def __init__(
        self,
        original: Callable[..., PyTree],
        traced: Callable[..., PyTree] | None = None,
        *,
        name: str | None = None,
        is_method: bool = False,
        is_slow: bool = False,
    ) -> None:
        super().__init__(original, is_method, binds=hasattr(type(original), "__get__"))
        if not isinstance(self, StandIn):
            functools.update_wrapper(self, original, updated=())
        name = name or original.__name__
        self._definition = capture.Definition(name, original, traced or original, is_slow)

    def was_hot(self, args: Args, kwargs: Kwargs) -> bool:
        return last_run.was_hot(self._definition.name, args, kwargs)

    def decide(
        self, args: Args, kwargs: Kwargs, fixed: int, notes: Notes, begun: list[capture.Candidate]
    ) -> capture.Decision:
        if (decision := capture.decide(self._definition, args, kwargs, fixed, begun)) is None:
            return None
        if callable(decision):
            last_run.note_hot(self._definition.name, args, kwargs)
        ledger.settle(notes, capture.cause_in(decision), is_last_word=callable(decision))
        return overflow.checked(decision, args, kwargs)

    def left_to_jax(
        self, why: str | Cause, args: Args, kwargs: Kwargs, seconds: float, nth: int, notes: Notes
    ) -> int:
        return misses.note(self._definition.name, why, args, kwargs, seconds, nth, notes)


_HAS_ITS_HOOKS: type[hooks.OperationHooks] = Operation

_OWN_CALLERS = ("gtrees._eager.indexing", "gtrees.random", "gtrees._trace.draws")
# Equinox finds the type of JAX's own arrays there, by making one.
_NEED_JAXS_ARRAYS = ("jax", "jaxlib", "gtrees", "equinox._serialisation")


@functools.lru_cache(maxsize=4096)
def serves_module(name: object) -> bool:
    """Whether a module's calls may be launches. JAX's and gtrees' own code need true arrays."""
    if name in (*_OWN_CALLERS, internals.TREE_MODULE):
        return True
    return not any(f"{name}.".startswith(f"{each}.") for each in _NEED_JAXS_ARRAYS)


def forget() -> None:
    """Makes every operation cold."""
    _ops.configure_operations(
        *costs.hot_marks(), config.max_executables, serves_module, list(internals.EAGER_SETTINGS)
    )


def _leave_all_to_jax() -> None:
    """Serves a forked child, where JAX has its own executables for each kind that is hot.

    A launch of several primitives may need XLA's threads where JAX's separate ones do not.
    """
    _ops.stop_operations()


forget()
reset.caches.append(forget)
forks.on_stranded(_leave_all_to_jax)
