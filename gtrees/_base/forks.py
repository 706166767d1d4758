"""Keeps a forked child to work that needs none of its parent's other threads.

XLA's threads do not survive a fork. So in a child of a process that had started JAX, a compile
hangs, though a small executable that exists still runs. Such a child is *stranded*, and gtrees
compiles nothing of its own there.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import internals

REASON = "the process was forked after JAX had started"

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_listeners: list[Callable[[], None]] = []
_is_stranded = False


def is_stranded() -> bool:
    return _is_stranded


def on_stranded(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def new_lock() -> "threading.RLock":
    """Returns a lock that is free in a child if another thread held it at the fork."""
    _locks.add(lock := threading.RLock())
    return lock


def _enter_child() -> None:
    global _is_stranded
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # `logging` frees its own locks in the same way.
    _is_stranded = internals.has_started_clients()
    for listener in _listeners if _is_stranded else ():
        listener()


os.register_at_fork(after_in_child=_enter_child)
