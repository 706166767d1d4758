"""Gives each new thread a stream that gtrees knows, so that exit can wait for the thread's calls.

A CPU device runs the calls of one stream in order. JAX gives each thread a stream too, but under a
number that depends on how jaxlib was built.
"""

import itertools
import threading

from .classes import xla_client

_new = itertools.count(1 << 40)  # A user would choose small numbers.
# Exit does not wait for a daemon that still runs, so a daemon takes only another daemon's stream.
_free: dict[bool, list[int]] = {False: [], True: []}
_run = vars(threading.Thread)["_bootstrap_inner"]


def of_ended_threads() -> list[int]:
    return _free[False] + _free[True]


def _run_on_known_stream(thread: threading.Thread) -> None:
    free = _free[bool(thread.daemon)]
    try:
        stream = free.pop()
    except IndexError:
        stream = next(_new)
    try:
        with xla_client.execution_stream_id(stream):
            _run(thread)
    finally:
        free.append(stream)


# Python has no public hook that runs on a thread as it starts.
setattr(threading.Thread, "_bootstrap_inner", _run_on_known_stream)  # noqa: B010
