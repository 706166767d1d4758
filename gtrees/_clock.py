"""Divides a run's time into parts, for `--report`. It needs no JAX, so it can time JAX's import."""

import collections
import contextlib
import enum
import threading
import time
from collections.abc import Iterator

from . import _imports

_MOST_SPANS_KEPT = 4096


class Part(enum.Enum):
    """What a thread spends time on. Each value is the part's name in the report."""

    IMPORTS = "imports"
    DEVICES = "starting devices"
    TRACING = "tracing"
    COMPILING = "compiling"
    LOADING = "cached compiles"
    STEPS = "steps"
    JAX = "work left to JAX"
    BACKGROUND = "compiling on gtrees' threads"


def is_own(thread: threading.Thread) -> bool:
    """Returns whether gtrees started the thread. The program waits for none of those."""
    return thread.name.startswith("gtrees ")


class _Thread(threading.local):
    """The spans that one thread has been charged for."""

    def __init__(self) -> None:
        self.is_own = is_own(threading.current_thread())
        self.spans = [(0.0, 0.0, 0.0)]
        """Each has its end, the seconds charged until then, and those of imports and devices."""


_thread = _Thread()
began: float | None = None
"""When the clock was started, if it runs."""
seconds: collections.defaultdict[Part, float] = collections.defaultdict(float)
counts: collections.Counter[Part] = collections.Counter()


def start() -> None:
    global began
    began = time.perf_counter()
    _imports.surround(_timing_import)


def charge(part: Part, duration: float, count: int = 1) -> float:
    """Takes a span that ends now, and charges the part with what no span inside it has taken.

    Returns the duration without imports and starting devices, which fall to whoever comes first.
    """
    if began is None:
        return duration
    now, spans = time.perf_counter(), _thread.spans
    _, charged, shared = spans[-1]
    while len(spans) > 1 and spans[-1][0] > now - duration:
        spans.pop()
    _, charged_before, shared_before = spans[-1]
    own = max(duration - (charged - charged_before), 0)
    shared += own if part in (Part.IMPORTS, Part.DEVICES) else 0
    spans.append((now, charged + own, shared))
    if len(spans) > _MOST_SPANS_KEPT:
        # A span that is still open may then be taken to have begun a little earlier than it did.
        del spans[1 : _MOST_SPANS_KEPT // 2 : 2]
    if not _thread.is_own or part is Part.COMPILING:
        part = Part.BACKGROUND if _thread.is_own else part
        seconds[part] += own
        counts[part] += count
    return max(duration - (shared - shared_before), 0)


@contextlib.contextmanager
def _timing_import(_: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    charge(Part.IMPORTS, time.perf_counter() - start)
