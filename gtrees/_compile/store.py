"""The process's one store of compiled work. It finds an entry by structure, whoever made it.

The store keeps nothing alive. An entry lasts for as long as a plan uses it or a `Shelf` keeps it.
"""

import collections
import contextlib
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .._base import forks, log
from .._base.config import config
from .._base.types import Jaxpr

T = TypeVar("T")


class _Slot:
    """A key's place in the store. The entry holds its slot, so the key goes when the entry does."""

    def __init__(self, key: Hashable) -> None:
        self._key, self._hash = key, hash(key)
        self.entry: Callable[[], Any] = lambda: None
        self.lock = forks.new_lock()
        """Whoever makes the entry holds this, so that threads wait only for the very same work."""

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is _Slot and self._key == other._key)


_slots: weakref.WeakKeyDictionary[_Slot, weakref.ref[_Slot]] = weakref.WeakKeyDictionary()
_lock = forks.new_lock()  # It guards `_slots`, and is never held while anything compiles.


def get(key: Hashable, make: Callable[[], T]) -> T:
    """Returns the entry for the key. If there is none, it stores what `make` returns."""
    new = _Slot(key)
    with _lock:
        if (slot := (known := _slots.get(new)) and known()) is None:
            slot, _slots[new] = new, weakref.ref(new)
    with slot.lock:
        if (entry := slot.entry()) is None:
            entry = make()
            vars(entry)["_slot"], slot.entry = slot, weakref.ref(entry)
        return entry


def clear() -> None:
    """Forgets every entry. Those that plans still use go on working."""
    for shelf in list(_shelves):
        shelf.clear()
    with _lock:
        _slots.clear()


class Shelf:
    """The entries that one Python function has used.

    An entry that the shelf *keeps* outlasts its plans, until the function has more than
    `config.max_executables`: to record again takes microseconds, and to compile again far longer.
    """

    def __init__(self) -> None:
        self.executables: weakref.WeakSet[Any] = weakref.WeakSet()
        """Whoever gets an entry that is one executable adds it here."""
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()
        self._by_jaxpr: weakref.WeakKeyDictionary[Jaxpr, Any] = weakref.WeakKeyDictionary()
        self._kept: collections.OrderedDict[Any, None] = collections.OrderedDict()
        self._lock = forks.new_lock()
        _shelves.add(self)

    def note_use(self, entry: Any) -> bool:
        """Returns whether the function uses this entry of the store for the first time."""
        with self._lock:
            is_new = entry not in self._used
            self._used.add(entry)
        return is_new

    def recall(self, jaxpr: Jaxpr, options: Hashable, find: Callable[[], T]) -> T:
        """Returns the entry that `find` gave for this very jaxpr, if it still exists.

        JAX gives the same jaxpr when an evicted signature comes back, and its key is slow to make.
        """
        if (known := self._by_jaxpr.get(jaxpr)) is None:
            known = self._by_jaxpr.setdefault(jaxpr, weakref.WeakValueDictionary())
        if (entry := known.get(options)) is None:
            entry = known[options] = find()
        return entry

    def keep(self, entry: Any) -> None:
        with self._lock:
            self._kept[entry] = None
            self._kept.move_to_end(entry)

    def trim(self, name: str) -> bool:
        """Lets go of the earliest kept entries. Returns whether the rest are within the limit."""
        with self._lock:
            while (count := len(self.executables)) > config.max_executables and self._kept:
                began = time.perf_counter()
                self._kept.popitem(last=False)
                for _ in range(count - len(self.executables)):
                    cause = f"max_executables is {config.max_executables}"
                    log.report(name, "evicted an executable", time.perf_counter() - began, cause)
            return count <= config.max_executables

    def clear(self) -> None:
        """Takes its entries out of the store, so that they are compiled again."""
        with self._lock:
            for entry in list(self._used):
                entry._slot.entry = lambda: None
            for entries in (self._used, self.executables, self._by_jaxpr, self._kept):
                entries.clear()

    @staticmethod
    def of(fun: Callable[..., Any]) -> "Shelf":
        """Returns the shelf that all wrappers of `fun` share, which goes when `fun` does."""
        with contextlib.suppress(TypeError):  # Not every callable can be a weak key.
            return _of_functions.get(fun) or _of_functions.setdefault(fun, Shelf())
        return Shelf()


_shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()
_of_functions: weakref.WeakKeyDictionary[Any, Shelf] = weakref.WeakKeyDictionary()
