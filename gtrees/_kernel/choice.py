"""Chooses a region's batch axes and its team, by the estimates of their schedules."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import region as regions
from . import schedule as schedules
from .graph import Kind, Region, Unsupported, walk
from .schedule import Card, Schedule, Team
from .schedule.steps import WARP, stages

_MOST_BATCH_AXES = 3
_MOST_MEMBERS = 1 << 30
_ALONE = Team(lanes=1, small=64)
_MOST_ELEMENTS_ALONE = 512
_BLOCKS = (64, 128, 256, 512, 1024)
_TINY, _SMALL = 4, 16
_CLOSE = 1.15
# A schedule of this many instructions must be twice as fast as a tiny one, as it compiles slowly.
_LONG = 20_000


class Choice(NamedTuple):
    """A schedule, and the seconds that it is thought to take."""

    schedule: Schedule
    seconds: float

    @property
    def badness(self) -> float:
        team = self.schedule.team
        sizes = (
            x.instructions * min(team.rounds(x.size), team.small)
            for x in stages(self.schedule.steps)
        )
        return self.seconds * (1 + sum(sizes) / _LONG)


def choose(region: Region, card: Card, may_narrow: bool) -> Choice:
    """Raises `Unsupported`, and with `may_narrow` also if the loops alone could split further."""
    axes = regions.batch_axes(region.body)
    usable = [each for each in axes if not each.is_pinned_outside]
    if may_narrow and axes and axes[0].size > math.prod(each.size for each in usable):
        raise Unsupported("the work around its loop mixes the members of a batch")
    choices, refusal = [], None
    for each in reversed(list(splits(region, usable))):
        # A batch that fills the GPU never gains by staying in one block.
        if choices and not each.batch and choices[-1].schedule.region.members >= card.processors:
            break
        try:
            choices.append(_best_team(regions.unrolled(each), card))
        except Unsupported as reason:
            refusal = reason
    if not choices:
        assert refusal is not None
        raise refusal
    return min(choices, key=lambda each: each.badness)


def splits(region: Region, axes: Sequence[regions.BatchAxis]) -> Iterator[Region]:
    """Yields the region as it is, and then the first split that works with each number of axes.

    Two axes may split together though neither does alone, as when one `any` spans both.
    """
    yield region
    axes = axes[:_MOST_BATCH_AXES]
    for count in range(1, len(axes) + 1):
        for batch in itertools.combinations(axes, count):
            if math.prod(each.size for each in batch) <= _MOST_MEMBERS:
                with contextlib.suppress(Unsupported):
                    yield regions.split(region, batch)
                    break


def _best_team(region: Region, card: Card) -> Choice:
    def attempt(team: Team) -> Choice:
        schedule = schedules.schedule(region, team, card)
        return Choice(schedule, schedules.in_kernel(schedule, card))

    nodes = (node for node in walk(region.body) if not node.blocks and node.results)
    sizes = (x.operands[1].size if x.kind is Kind.SCATTER else x.results[0].size for x in nodes)
    largest, choices = max(sizes, default=1), []
    if largest <= _MOST_ELEMENTS_ALONE:
        with contextlib.suppress(Unsupported):
            choices.append(attempt(_ALONE))
    if largest > _TINY or not choices:
        best = attempt(Team(WARP, _TINY))
        for lanes in (each for each in _BLOCKS if each < 2 * largest):
            if (larger := attempt(Team(lanes, _TINY))).badness > _CLOSE * best.badness:
                break
            best = min(best, larger, key=lambda each: each.badness)
        # More folds away in registers than the estimate knows, so they win a close race.
        roomy = attempt(best.schedule.team._replace(small=_SMALL))
        choices.append(roomy if roomy.badness < _CLOSE * best.badness else best)
    return min(choices, key=lambda each: each.badness)
