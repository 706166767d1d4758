"""Finds the streams on which JAX runs each thread's calls, so that exit can wait for them.

A CPU device runs the calls of one stream in order. A stream's number is `std::hash` of its thread.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Iterable

from jax._src.lib import _jax  # pyright: ignore[reportPrivateImportUsage]

_HASH_BYTES = "_ZSt11_Hash_bytesPKvmm"
_HASH_SEED = 0xC70F6907

_start = threading.Thread.start
# The system gives an ended thread's id to a later one, which keeps this set small.
_threads: set[int | None] = set()


def of_ended_threads() -> list[int]:
    return _streams_of(_threads - sys._current_frames().keys())


def of_running_threads() -> list[int]:
    return _streams_of(sys._current_frames().keys() - {threading.get_ident()})


def _streams_of(threads: Iterable[int | None]) -> list[int]:
    """Gives both libc++'s hash, which is the id, and libstdc++'s, as jaxlib has had each."""
    streams = [each for each in threads if each is not None]
    if streams and (hash_bytes := getattr(ctypes.CDLL(_jax.__file__), _HASH_BYTES, None)):
        hash_bytes.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t
        hash_bytes.restype = ctypes.c_int64
        streams += [hash_bytes(x.to_bytes(8, sys.byteorder), 8, _HASH_SEED) for x in streams]
    return streams


@functools.wraps(_start)
def _start_and_remember(self: threading.Thread) -> None:
    _start(self)
    _threads.add(self.ident)


# Python keeps no record of the threads that have ended.
threading.Thread.start = _start_and_remember
_threads.update(each.ident for each in threading.enumerate())
