"""Puts a barrier wherever one lane may touch what another has touched since the last one."""

from collections.abc import Iterable, Sequence

from .steps import Access, Branch, Loop, Reach, Space, Stage, Step, Team, stages

_Pending = frozenset[Access]


def place(steps: Sequence[Step], team: Team) -> None:
    if team.lanes > 1:
        _follow(steps, frozenset())


def _follow(steps: Sequence[Step], pending: _Pending) -> _Pending:
    """Takes the accesses since the last barrier, and returns those at the end of the steps."""
    for step in steps:
        if isinstance(step, Stage):
            step.waits |= _conflicts(step.accesses, pending)
            pending = _in_memory(step.accesses) | (frozenset() if step.waits else pending)
        elif isinstance(step, Branch):
            pending = _follow(step.if_true, pending) | _follow(step.if_false, pending)
        elif isinstance(step, Loop):
            pending = _follow_loop(step, pending)
    return pending


def _follow_loop(loop: Loop, pending: _Pending) -> _Pending:
    # One barrier before the loop may save one in each trip.
    inside = {access for stage in stages([*loop.test, *loop.trip]) for access in stage.accesses}
    loop.waits |= _conflicts(inside, pending)
    pending = frozenset() if loop.waits else pending
    while True:
        tested = _follow(loop.test, pending)
        if (again := _follow(loop.trip, tested)) <= pending:
            return tested
        pending |= again


def _in_memory(accesses: Iterable[Access]) -> _Pending:
    return frozenset(each for each in accesses if each.buffer.space is not Space.REGISTERS)


def _conflicts(accesses: Iterable[Access], pending: _Pending) -> bool:
    return any(
        Access(buffer, other, has_written) in pending
        for buffer, reach, writes in _in_memory(accesses)
        for other in Reach
        if other is not reach or reach is Reach.ANY
        for has_written in (True, not writes)
    )
