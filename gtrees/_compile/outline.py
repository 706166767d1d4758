"""How a program runs, as a tree that `gtrees.explain` prints and draws."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._base import internals
from .._base.types import Jaxpr
from .equations import Visit


class Role(enum.Enum):
    """What a part of the tree stands for."""

    NOTE = enum.auto()
    """A remark on the program around it."""
    CAPTURED = enum.auto()
    PLAIN = enum.auto()
    CHOICE = enum.auto()
    """Its own parts are branches, of which a call takes one."""
    BRANCH = enum.auto()
    LOOP = enum.auto()


class Part(NamedTuple):
    """One node of the tree. Its own parts are in the order in which they run."""

    role: Role
    text: str = ""
    parts: Sequence["Part"] = ()


def lines(parts: Iterable[Part]) -> Iterator[str]:
    """A part without text has no line, and does not indent its own parts."""
    for part in parts:
        if part.text:
            yield part.text
        yield from (("  " if part.text else "") + line for line in lines(part.parts))


def of_control_flow(jaxpr: Jaxpr, caller: Visit | None = None) -> Iterator[Part]:
    """Yields the loops and conditions of a jaxpr that runs as one launch."""
    for equation in jaxpr.eqns:
        visit = Visit(equation, 1, caller)
        inner = [list(of_control_flow(each, visit)) for each in internals.inner_jaxprs(equation)]
        if internals.branches_of_cond(equation):
            title = f"`cond` ({visit.line}), branch"
            branches = [Part(Role.BRANCH, f"{title} {i}", each) for i, each in enumerate(inner)]
            yield Part(Role.CHOICE, parts=branches)
        elif visit.name in ("scan", "while"):
            parts = [part for each in inner for part in each]
            yield Part(Role.LOOP, f"`{visit.name}` ({visit.line})", parts)
        elif visit.name != "pallas_call":
            yield from (part for each in inner for part in each)
