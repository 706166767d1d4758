"""What went wrong with a branch, in the user's terms."""

import traceback
from collections.abc import Iterator
from typing import TypeVar

import jax

from .._base import internals
from .._base.config import config
from .._base.internals import Complaint
from .._base.owners import is_go_between
from .requests import Line

E = TypeVar("E", bound=BaseException)

_OF_TRACERS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# JAX reports a traced shape, slice or format as one of these.
_GENERAL = (TypeError, IndexError, ValueError, AttributeError)


def needs_values(error: BaseException) -> bool:
    """Whether the error came from asking a tracer for its value."""
    return any(
        isinstance(each, _OF_TRACERS)
        or (type(each) in _GENERAL and Complaint.TRACED_VALUE.is_in(each))
        for each in _chain(error)
    )


def calls_for_branches(error: BaseException) -> bool:
    """Returns whether the branch tracer can avoid this error of a `jax.jit`."""
    if found := config.branches and needs_values(error):
        internals.release_failed_traces(error)
    return found or (type(error) is ValueError and Complaint.SEVERAL_DEVICES.is_in(error))


def lines_of(error: BaseException) -> set[tuple[str, int]]:
    """The files and line numbers that the error has come through."""
    return {
        (frame.f_code.co_filename, number)
        for each in _chain(error)
        for frame, number in traceback.walk_tb(each.__traceback__)
    }


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


class Impure(RuntimeError):
    """A function has not done the same again, given the same outcomes."""


def impure(name: str, line: Line | None) -> Impure:
    where = f"before {line}" if line else "before it returned"
    return Impure(
        f"gtrees.jit({name}) is not pure: given the same outcomes, it did something else {where} "
        "than on an earlier call. It runs once for each path, so it must not depend on state that "
        "changes, such as a global, a counter, NumPy's random numbers or a cache of arrays. Pass "
        "that state as an argument, or call its clear_cache() after a change."
    )


def explained(error: E) -> E:
    """Marks an error that names its function and its remedy, so that no caller adds its own."""
    vars(error)["_is_explained"] = True
    return error


def is_explained(error: BaseException) -> bool:
    return "_is_explained" in vars(error)


def explain_leak(error: BaseException, name: str) -> None:
    if isinstance(error, jax.errors.UnexpectedTracerError):
        _prefix(
            error,
            name,
            "uses a traced value from an earlier run, kept in a global, an attribute or a cache. "
            "A function with branches runs once for each path, so it must be pure. Return the "
            "value, or make it under jax.ensure_compile_time_eval().",
        )


def add_remedy(error: BaseException, name: str) -> None:
    """Adds a remedy to the error if it is about a value that gtrees can never read."""
    if isinstance(error, _OF_TRACERS) and (remedy := _remedy(error)):
        _prefix(error, name, f"reads a value {remedy}")


def _prefix(error: BaseException, name: str, text: str) -> None:
    """Puts the user's line and the text before JAX's message."""
    frames = traceback.walk_tb(error.__traceback__)
    places = ((frame.f_code.co_filename, number) for frame, number in frames)
    lines = [f"{file}:{number}" for file, number in places if not is_go_between(file)]
    if not is_explained(error):
        explained(error)
        error.args = (f"gtrees.jit({name}): {lines[-1] if lines else 'it'} {text}\n\n{error}",)


def _remedy(error: BaseException) -> str | None:
    if Complaint.BATCHED_VALUE.is_in(error):
        return (
            "that jax.vmap has batched, so each example could go its own way. Use jnp.where or "
            "lax.cond there, or call the function once for each example."
        )
    staged = internals.staged_in(error)
    if staged is None:
        return None
    if staged == "jit":
        return (
            "inside a jax.jit, which compiles all that it calls as one piece. Replace that "
            "jax.jit with gtrees.jit, or use lax.cond or lax.while_loop there."
        )
    return (
        f"inside a body that JAX compiles as one piece ({staged}). Write that loop or "
        "condition in Python too, move the read out of it, or use lax.cond or jnp.where there."
    )
