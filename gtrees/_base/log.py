"""What goes to the `gtrees` logger: the slow events, each with its cause and duration."""

import functools
import logging
import threading
import time
from typing import Self

from .. import _ops

logger = logging.getLogger("gtrees")
# A script that sets the root logger's level, as absl does, has not asked for these lines.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING)


class _Current(threading.local):
    """The miss that this thread is working on."""

    miss: "Miss | None" = None


_current = _Current()


class Miss:
    """A call's time in Python. Its cause is known last, so its events are logged at its end."""

    def __init__(self, name: str, counters: _ops.Counters) -> None:
        self.cause = "the call failed"
        self.captures: list[tuple[str, str, float]] = []
        self._name, self._counters = name, counters

    def __enter__(self) -> Self:
        self._outer, _current.miss = _current.miss, self
        self._traces, self._began = self._counters.traces, time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        _current.miss = self._outer
        if self._counters.traces > self._traces:
            capturing = sum(seconds for _, _, seconds in self.captures)
            seconds = time.perf_counter() - self._began - capturing
            report(self._name, "traced", seconds, self.cause)
        for name, summary, seconds in self.captures:
            _report_capture(name, summary, seconds, self.cause)


def times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def report(name: str, event: str, seconds: float, cause: str, level: int = logging.INFO) -> None:
    logger.log(level, "%s: %s in %.3f ms, because: %s", name, event, 1e3 * seconds, cause)


def captured(name: str, summary: str, seconds: float) -> None:
    if _current.miss is None:
        _report_capture(name, summary, seconds, "a new subgraph")
    else:
        _current.miss.captures.append((name, summary, seconds))


def _report_capture(name: str, summary: str, seconds: float, cause: str) -> None:
    report(name, f"compiled and captured ({summary})", seconds, cause)


def recorded(name: str, is_eviction: bool, count: int, seconds: float) -> None:
    if not logger.isEnabledFor(logging.DEBUG):
        return
    if is_eviction:
        event, cause = "evicted a recording", f"max_recordings is {count}"
    else:
        event = "made a recording"
        cause = "it had none" if count == 1 else "another set of addresses keeps coming back"
    report(name, event, seconds, cause, logging.DEBUG)


# A logger remembers each level's answer until its settings change. Asking that memory runs no
# bytecode, so neither does a call that records while the log is off.
is_logging = functools.partial(getattr(logger, "_cache", {}).get, logging.DEBUG)
