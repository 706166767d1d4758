"""Chooses how many lanes share each element of a reduction."""

import math

from ..._compile import costs
from ..graph import Kind, Node, Value
from ..region.builder import Builder
from .steps import WARP, Team


def length(reduction: Node) -> int:
    """Returns how many terms make one element."""
    return reduction.operands[0].size // reduction.results[0].size


def group(reduction: Node, team: Team, instructions: float) -> tuple[int, float]:
    """Returns the number of lanes, and what a term costs when they share the work."""
    size, terms = reduction.results[0].size, length(reduction)
    is_small = size <= team.small
    most = (
        1 if team.lanes == 1 or not _may_regroup(reduction) else WARP // (size if is_small else 1)
    )
    choices = [2**power for power in range(most.bit_length()) if 2**power < 2 * terms]
    matrices = [x for each in reduction.operands for x in _matrices(each, reduction)]

    def term(lanes: int) -> float:
        # Lanes that read far apart wait for each other's turn at the memory.
        turns = (min(WARP // lanes, size) if by_rows else lanes for by_rows in matrices)
        return instructions + sum(each - 1 for each in turns) * (team.lanes > 1)

    def cycles(lanes: int) -> float:
        return math.hypot(*latency_and_issue(reduction, team, lanes, term(lanes)))

    best = min(choices, key=cycles)
    return best, term(best)


def latency_and_issue(
    reduction: Node, team: Team, lanes: int, instructions: float
) -> tuple[float, float]:
    """Returns the cycles that one warp takes, and those that its processor spends on all warps."""
    size, terms = reduction.results[0].size, -(-length(reduction) // lanes)
    if size <= team.small or team.lanes == 1:
        rounds, warps = size if lanes == 1 else 1, -(-team.lanes // WARP)
        shuffles = 0 if lanes == 1 else math.log2(lanes) + 1
    else:
        rounds, shuffles = -(-size * lanes // team.lanes), math.log2(lanes)
        warps = -(-min(size * lanes, team.lanes) // WARP)
    count = rounds * (terms * instructions + 2 * shuffles)
    latency = count * costs.OVERLAPPED_CYCLES + rounds * shuffles * costs.SHUFFLE_CYCLES
    return latency, count * warps * costs.ISSUE_CYCLES


def reads_own(reduction: Node, team: Team, lanes: int) -> bool:
    """Returns whether each term is read by the one lane that would compute it if it were stored."""
    return (
        reduction.results[0].size == 1
        and team.lanes == WARP
        and lanes >= min(WARP, length(reduction))
    )


def _may_regroup(reduction: Node) -> bool:
    """Each lane starts with the first values, so these must not add up."""
    firsts = list(reduction.operands[len(reduction.results) :])
    return Builder().combine(reduction.detail.combiner, *firsts, *firsts) == firsts or (
        reduction.detail.combiner.function in ("maximum", "minimum")
    )


def _matrices(value: Value, reduction: Node, depth: int = 2) -> list[bool]:
    """For each matrix among a product's factors, returns whether it is summed along its rows."""
    axes, rank = reduction.detail.axes, len(value.shape)
    if depth and (node := value.made_by(Kind.MAP)):
        return [x for each in node.operands for x in _matrices(each, reduction, depth - 1)]
    take = value.made_by(Kind.TAKE)
    along = [each.axis for each in take.detail] if take else range(rank)
    last_kept = max((axis for axis in range(rank) if axis not in axes), default=None)
    is_long = last_kept is not None and length(reduction) >= WARP // 2
    return [along[-1] in axes] if is_long and last_kept in along else []
