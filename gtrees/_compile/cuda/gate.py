"""Keeps captures apart from each other and from compiles.

XLA's autotuner synchronizes the GPU, which CUDA forbids while a stream captures. So compiles share
a gate that a capture holds alone.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator


class Gate:
    """A lock that is shared or held alone. Whoever waits to hold it alone goes before new sharers.

    A thread may enter it again in either way, as a lowering rule or a finalizer may call gtrees.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # These count each thread's entries. One that waits to be alone is busy with nothing else,
        # so its own shares hold nobody up.
        self._sharing: collections.Counter[int] = collections.Counter()
        self._wanting: collections.Counter[int] = collections.Counter()
        self._owner: int | None = None

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            if me not in self._sharing and me not in self._wanting:
                self._changed.wait_for(lambda: not self._wanting)
            self._sharing[me] += 1
        try:
            yield
        finally:
            with self._changed:
                self._leave(self._sharing, me)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._wanting[me] += 1
        try:
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_free_for(me))
                self._owner = me
            yield
        finally:
            with self._changed:
                self._leave(self._wanting, me)
                if self._owner == me and me not in self._wanting:
                    self._owner = None

    def _is_free_for(self, me: int) -> bool:
        return self._owner in (None, me) and self._sharing.keys() <= self._wanting.keys()

    def _leave(self, entries: collections.Counter[int], me: int) -> None:
        entries[me] -= 1
        if not entries[me]:
            del entries[me]
        self._changed.notify_all()


_gate = Gate()


def between_captures() -> contextlib.AbstractContextManager[None]:
    """Waits for the captures that are under way, and keeps others from starting. Compile in it."""
    return _gate.shared()


def capturing() -> contextlib.AbstractContextManager[None]:
    """Waits for the compiles and the capture that are under way, and keeps others from starting."""
    return _gate.alone()
