"""Copies large results from a GPU on another thread, for `copy_to_host_async`.

That thread makes an ordinary read, which holds the array's block and leaves the bytes with it.
"""

import functools
import weakref
from concurrent import futures

from .. import _ops

# A smaller array is copied in less time than it takes to wake a thread.
MIN_BYTES = 1 << 20

pending: dict[int, futures.Future[None]] = {}
"""The copies that have not ended, by their arrays' addresses."""


def start(array: _ops.ArrayBase) -> None:
    key = id(array)
    try:
        pending[key] = copy = _executor().submit(_read, weakref.ref(array))
    except RuntimeError:
        # Python is exiting, and starts no more threads.
        return
    copy.add_done_callback(lambda _: pending.pop(key, None))


def join(array: _ops.ArrayBase) -> None:
    """Waits for a copy that has begun, and cancels one that has not.

    The caller then reads the array itself, which raises any error that the copy met.
    """
    copy = pending.get(id(array))
    if copy is not None and not copy.cancel():
        futures.wait([copy])


def _read(reference: weakref.ref[_ops.ArrayBase]) -> None:
    if (array := reference()) is not None:
        array._read_bytes()


@functools.cache
def _executor() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(1, thread_name_prefix="gtrees copies to the host")
