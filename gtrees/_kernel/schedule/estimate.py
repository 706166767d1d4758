"""Estimates how long a region takes as one kernel, and at the least as XLA's kernels in a graph."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._compile import costs
from ..graph import Block, Kind, Node, Region, Value, trips
from ..region.substitutes import LARGEST_MATRIX
from . import reductions
from .fusion import Fusion
from .steps import WARP, Branch, Card, Loop, Mode, Schedule, Space, Stage, Step, Team

_THREADS_AT_ONCE = 1024
_LOADS_IN_FLIGHT = 16
_SHORTEST_LIBRARY_PRODUCT = 16


class _Cycles(NamedTuple):
    """What one team's work takes."""

    latency: float = 0
    """This is its time on a processor that it has to itself."""
    issue: float = 0
    """The processor can do nothing for other teams in this time."""


def in_kernel(schedule: Schedule, card: Card) -> float:
    """Returns seconds."""
    latency, issue = _cycles(schedule.steps, schedule)
    lanes = schedule.team.lanes
    # Teams of one lane share their warp's instructions.
    teams = math.ceil(schedule.region.members / (WARP if lanes == 1 else 1) / card.processors)
    waves = math.ceil(teams * max(lanes, WARP) / _THREADS_AT_ONCE)
    return costs.KERNEL + max(latency * waves, issue * teams) * costs.CYCLE


def _cycles(steps: Sequence[Step], schedule: Schedule) -> _Cycles:
    parts = [_Cycles()]
    for step in steps:
        if isinstance(step, Stage):
            parts.append(_cycles_of_stage(step, schedule))
        elif isinstance(step, Branch):
            parts.append(max(_cycles(each, schedule) for each in (step.if_true, step.if_false)))
        elif isinstance(step, Loop):
            count = costs.UNKNOWN_TRIPS if step.trips is None else step.trips
            latency, issue = _cycles([*step.test, *step.trip], schedule)
            parts.append(_Cycles(count * (latency + costs.JUMP_CYCLES), count * issue))
    return _Cycles(*map(sum, zip(*parts, strict=True)))


def _cycles_of_stage(stage: Stage, schedule: Schedule) -> _Cycles:
    team, work = schedule.team, stage.work
    rounds = -(-stage.size // team.lanes) if stage.mode is Mode.SPREAD else stage.size
    spaces = [(access.buffer.space, access.writes) for access in stage.accesses]
    stores = sum(writes and space not in (Space.REGISTERS, Space.LANES) for space, writes in spaces)
    if isinstance(work, Node) and work.kind is Kind.REDUCE:
        latency, issue = reductions.latency_and_issue(work, team, stage.group, stage.instructions)
        rounds = max(rounds, rounds * reductions.length(work) // stage.group)
    else:
        active = {Mode.EVERY: team.lanes, Mode.SPREAD: min(stage.size, team.lanes), Mode.FIRST: 1}
        count = rounds * (stage.instructions + stores)
        is_spelled_out = stage.mode is Mode.EVERY and 1 < stage.size <= team.small
        latency = count * (costs.OVERLAPPED_CYCLES if is_spelled_out else costs.INSTRUCTION_CYCLES)
        issue = count * -(-active[stage.mode] // WARP) * costs.ISSUE_CYCLES
    is_serial = isinstance(work, Node) and work.kind is Kind.SCATTER and bool(work.detail.function)
    loads = {space for space, writes in spaces if is_serial or not writes}
    waits = rounds if is_serial else -(-rounds // _LOADS_IN_FLIGHT)
    issue += stage.streamed * costs.GLOBAL_BYTE_CYCLES * (WARP if team.lanes == 1 else 1)
    if stage.streamed or not loads.isdisjoint({Space.SCRATCH, Space.OUTPUT}):
        latency += waits * costs.GLOBAL_CYCLES
    elif Space.SHARED in loads:
        latency += waits * costs.SHARED_CYCLES
    barrier = stage.waits * costs.BARRIER_CYCLES * math.log2(max(team.lanes // 16, 1))
    return _Cycles(math.hypot(latency, issue) + barrier, issue)


def in_graph(region: Region) -> float:
    """Returns seconds. It errs on the short side, so that a kernel has to be clearly better."""
    fusion = Fusion(region.body, Team(lanes=1, small=1))
    return _in_graph(region.body, fusion, is_in_loop=False)


def _in_graph(block: Block, fusion: Fusion, is_in_loop: bool) -> float:
    """XLA fuses much, and independent kernels overlap. So only the longest chain of them counts."""
    seconds, chains = 0.0, dict[Value, int]()
    for node in block.nodes:
        chain = max((chains.get(each, 0) for each in node.operands), default=0)
        chains |= dict.fromkeys(node.results, chain + _kernels(node))
        inner = [_in_graph(x, fusion, is_in_loop or node.kind is Kind.LOOP) for x in node.blocks]
        if node.kind is Kind.BRANCH:
            seconds += max(inner) - costs.KERNEL_IN_TRIP
        elif node.kind is Kind.LOOP:
            count = costs.UNKNOWN_TRIPS if (known := trips(node)) is None else known
            # Such a loop may stand for one call of a library's solver.
            count = min(count, 4) if is_in_loop and known and known <= LARGEST_MATRIX else count
            seconds += count * (sum(inner) - costs.KERNEL_IN_TRIP)
        elif node.results and node.results[0] not in fusion.fused:
            seconds += fusion.instructions(node) * costs.CYCLE * 2
            touched = node.operands[1] if node.kind is Kind.SCATTER else node.results[0]
            seconds += touched.size * touched.dtype.itemsize * costs.FASTEST_BYTE
            seconds += node.operands[0].size * costs.GPU.operation * (node.kind is Kind.REDUCE)
    return seconds + max([1, *chains.values()]) * costs.KERNEL_IN_TRIP


def _kernels(node: Node) -> int:
    """A product of matrices is a library's kernel, into which XLA fuses nothing."""
    if node.kind is not Kind.REDUCE:
        return 0
    is_product = len(node.results[0].shape) > 1 and node.operands[0].operands_of("multiply")
    return 2 if is_product and reductions.length(node) >= _SHORTEST_LIBRARY_PRODUCT else 1
