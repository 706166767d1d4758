"""Makes it repeatable which tracers are alive at a cut.

Those become the subgraph's outputs. If that depended on when Python's collector happened to run,
the trips of a loop would not share an executable.
"""

import contextlib
import gc
from collections.abc import Iterator

from .._base import forks

_lock = forks.new_lock()
_pauses = 0
_was_enabled = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    global _pauses, _was_enabled
    with _lock:
        if _pauses == 0:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if _pauses == 0 and _was_enabled:
                gc.enable()


def collect_young() -> None:
    """While the collector is paused, all that a stretch has made is young."""
    gc.collect(0)
