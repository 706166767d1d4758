"""Lets a program be lowered and compiled while a thread makes something that it needs to run.

Such work hardly ever fails. If it does, the program is made again with nothing put off, so that
whoever needed the work hears of the failure in time to do without it.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class _Failed(Exception):
    """Something that was put off has failed, so the program that is being made cannot run."""


class _Current(threading.local):
    """The program that this thread is making."""

    is_making = False
    actions: list[Callable[[], None]] | None = None
    """These have been put off. It is None where nothing may be."""


_current = _Current()


def making(make: Callable[[], T]) -> T:
    """Returns `make()` once all that it has put off is done. Calls may be nested."""
    if _current.is_making:
        made = make()
        finish()
        return made
    _current.is_making = True
    # Python starts no thread once the main one has ended, which only that thread can rule out.
    main = threading.main_thread()
    _current.actions = [] if threading.current_thread() is main and main.is_alive() else None
    try:
        try:
            return making(make)
        except _Failed:
            _current.actions = None
        return make()
    finally:
        _current.is_making, _current.actions = False, None


def is_allowed() -> bool:
    return _current.actions is not None


def put_off(action: Callable[[], None]) -> None:
    assert _current.actions is not None
    _current.actions.append(action)


def finish() -> None:
    """Call it before any part of the program runs."""
    while _current.actions:
        try:
            _current.actions[0]()
        except Exception as error:
            raise _Failed from error
        del _current.actions[0]
