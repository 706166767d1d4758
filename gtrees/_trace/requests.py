"""Who wants a traced value, and whether to cut the function there.

JAX asks all the time whether a value happens to be known, and does well without. So the user's
code gets its answer at once, and JAX's only where a refusal has already ended in an error.
"""

import enum
import functools
import itertools
from types import CodeType, FrameType
from typing import NamedTuple

from .._base import internals
from .._base.owners import Owner, is_go_between, owner_of_file


class Part(enum.Enum):
    """How much of a value is read. The less, the more calls share a path."""

    TRUTH = enum.auto()
    INTEGER = enum.auto()
    ALL = enum.auto()


_MIRROR = -1
_PARTS = {"__bool__": Part.TRUTH, "__int__": Part.INTEGER}


class Line(NamedTuple):
    """A place in the user's source."""

    file: str
    number: int
    columns: tuple[int | None, ...] = ()  # Tell the reads of one line apart.

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" + " (backward)" * (self.columns.count(_MIRROR) % 2)

    def mirrored(self) -> "Line":
        """Where a backward pass comes by this line."""
        return self._replace(columns=(*self.columns, _MIRROR))


class Request(NamedTuple):
    """Somebody's wish to know the value of a tracer."""

    part: Part
    line: Line  # The user's.
    asker: Line | None  # Of whoever may do without: JAX, or code that only probes.
    is_probe: bool  # It only asks whether the value is known.


def _line(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno, _columns(frame.f_code, frame.f_lasti))


@functools.lru_cache(maxsize=1024)
def _columns(code: CodeType, offset: int) -> tuple[int | None, ...]:
    """Unlike the offset, they stay the same when Python specializes or duplicates the code."""
    return next(itertools.islice(code.co_positions(), offset // 2, None))[2:]


def users_frame(frame: FrameType) -> FrameType:
    while is_go_between(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame


def users_line(frame: FrameType) -> Line:
    return _line(users_frame(frame))


def users_stack(frame: FrameType | None, outermost: FrameType | None) -> frozenset[Line]:
    """A set, so that recursion counts as a loop."""
    lines = set()
    while frame is not None and frame is not outermost:
        if not is_go_between(frame.f_code.co_filename):
            lines.add(_line(frame))
        frame = frame.f_back
    return frozenset(lines)


def identify(frame: FrameType, is_probe: bool) -> Request:
    """`frame` called a method of the tracer."""
    part = Part.ALL
    while frame.f_back:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if not is_go_between(file):
            break
        if owner_of_file(file) is Owner.JAX and name not in internals.RELAYS:
            if name not in internals.CONVERSIONS:
                return Request(part, users_line(frame), _line(frame), is_probe)
            part, is_probe = _PARTS.get(name, Part.ALL), False
        frame = frame.f_back
    line = users_line(frame)
    return Request(part, line, line if is_probe else None, is_probe)


class Refusals:
    """Remembers which of JAX's requests one run has refused, in case it then fails for one of them.

    Only those of the latest line of the user's that made any can be the cause.
    """

    def __init__(self, granted: set[Request]) -> None:
        self.granted = frozenset(granted)
        """The requests that this run answers."""
        self._granted_later = granted
        self._refused: dict[Request, None] = {}

    def add(self, request: Request) -> None:
        if self._refused and next(iter(self._refused)).line[:2] != request.line[:2]:
            self._refused.clear()
        self._refused.pop(request, None)
        self._refused[request] = None

    def grant_likeliest(self, failed_lines: set[tuple[str, int]]) -> bool:
        """Grants the likeliest cause of an error from now on. Returns False if there is none."""
        suspects = [r for r in self._refused if r.line[:2] in failed_lines]
        suspects = [request for request in suspects if request not in self.granted]
        demands = [request for request in suspects if not request.is_probe]
        self._granted_later.update((demands or suspects)[-1:])
        return bool(suspects)
