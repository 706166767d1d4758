"""Lets the independent kernels of a captured graph run side by side.

XLA queues its kernels in one chain. A small kernel leaves most of the GPU idle, so the chain is
replaced by a few lanes, with edges between them wherever two operations touch the same memory.
An operation whose footprint is not known, such as a library's, waits for all before it and holds
up all after it. If the footprints do not add up to a sound flow of data, the chain stays.

The starts and ends of loops and branches divide a graph into *stretches*, each with its own lanes.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import costs
from .hlo import Kernel

BOUNDARIES = {"<loop>": 1, "<branch>": 1, "<end>": -1}
"""How each changes the depth of what follows."""

_MAX_OPERATIONS = 4096
_LANES = 4
_MAX_EXTRA_SCRATCH = 16 << 20
_ALIGNMENT = 512


class Rearrangement(NamedTuple):
    """The new order of a graph, and the new places of its temporaries."""

    edges: list[tuple[int, int]]
    moved: list[tuple[int, int, int]]
    """An operation, which of its pointers, and where in the scratch that points from now on."""
    scratch_size: int


@dataclasses.dataclass(eq=False)
class _Value:
    """Bytes that one operation writes, and others read or update in place."""

    slot: int
    start: int
    end: int
    is_unread: bool = False
    is_alone: bool = False  # No other value ever lies on its bytes.

    def overlaps(self, other: "_Value") -> bool:
        return self.start < other.end and other.start < self.end

    def holds(self, other: "_Value") -> bool:
        return self.start <= other.start and other.end <= self.end

    def lies_at(self, other: "_Value") -> bool:
        return (self.start, self.end) == (other.start, other.end)


@dataclasses.dataclass
class _Access:
    """One pointer of an operation, and the value that it reads or writes."""

    pointer: int
    value: _Value
    writes: bool
    is_copy: bool  # Only a copy or a fill touches part of a value.
    offset: int = 0


_Operation = list[_Access] | None


class _Unsound(Exception):
    """The reads and writes do not add up, so the kernels must stay in XLA's order."""


def rearrange(
    footprints: Sequence[Any], kernels: Mapping[str, Kernel], sizes: Sequence[int], inputs: int
) -> Rearrangement | None:
    """None to keep the chain. `sizes` are those of the inputs, the outputs and the scratch."""
    boundaries = [index for index, each in enumerate(footprints) if each.name in BOUNDARIES]
    edges, moved, scratch_size, depth, has_lanes = [], [], sizes[-1], 0, False
    for before, end in itertools.pairwise([-1, *boundaries, len(footprints)]):
        start, count = before + 1, end - before - 1
        operations = [_accesses(footprint, kernels) for footprint in footprints[start:end]]
        lanes = _lanes(operations, sizes, None if boundaries else inputs, is_in_body=depth > 0)
        has_lanes |= lanes is not None
        lanes = lanes or Rearrangement(list(itertools.pairwise(range(count))), [], 0)
        # What waits for nothing else waits for the boundary, and the next boundary for the rest.
        firsts = set(range(max(count, 1))) - {later for _, later in lanes.edges}
        lasts = set(range(count)) - {earlier for earlier, _ in lanes.edges}
        within = [*((-1, i) for i in sorted(firsts)), *lanes.edges, *((i, count) for i in lasts)]
        edges += [(start + earlier, start + later) for earlier, later in within]
        moved += [(start + index, pointer, offset) for index, pointer, offset in lanes.moved]
        scratch_size = max(scratch_size, lanes.scratch_size)
        depth += BOUNDARIES[footprints[end].name] if end < len(footprints) else 0
    edges = [
        (earlier, later) for earlier, later in edges if earlier >= 0 and later < len(footprints)
    ]
    return Rearrangement(edges, moved, scratch_size) if has_lanes else None


def _lanes(
    operations: list[_Operation], sizes: Sequence[int], inputs: int | None, is_in_body: bool
) -> Rearrangement | None:
    """Rearranges one stretch. `inputs` is None unless that is the whole graph."""
    if not 2 < len(operations) <= _MAX_OPERATIONS:
        return None
    try:
        temporaries = _follow_values(operations, sizes, inputs)
    except _Unsound:
        return None
    scratch_size = _spread(temporaries, len(sizes) - 1, sizes[-1])
    edges = _schedule(operations, _dependencies(operations), is_in_body)
    if edges is None:
        return None
    moved = [
        (index, access.pointer, access.value.start + access.offset)
        for index, operation in enumerate(operations)
        for access in operation or ()
        if access.value.slot == len(sizes) - 1
    ]
    return Rearrangement(edges, moved, scratch_size)


def _accesses(footprint: Any, kernels: Mapping[str, Kernel]) -> _Operation:
    """Reads come first. Constants are left out, as nothing writes them."""
    pointers, size = footprint.pointers, footprint.nbytes
    builtin = {
        "<copy>": Kernel([size], [size]),
        "<fill>": Kernel([], [size]),
        "gtrees_decide": Kernel([0, 1, 0], []),  # See ops/cuda/decision.h.
    }
    kernel = builtin.get(footprint.name) or kernels.get(footprint.name)
    if kernel is None or len(sizes := kernel.operand_sizes + kernel.result_sizes) != len(pointers):
        return None
    present = [(index, *pointer) for index, pointer in enumerate(pointers) if pointer]
    reads, is_copy = len(kernel.operand_sizes), footprint.name in ("<copy>", "<fill>")
    return [
        _Access(n, _Value(slot, start, start + sizes[i]), i >= reads, is_copy)
        for n, (i, slot, start) in enumerate(present)
        if sizes[i]
    ]


def _follow_values(
    operations: list[_Operation], sizes: Sequence[int], inputs: int | None
) -> list[_Value]:
    """Gives all accesses of a value one object, and returns the values that may lie anywhere.

    If some operations are unknown, those are the values that are made and overwritten between two
    of them.
    """
    current: defaultdict[int, list[_Value]] = defaultdict(list)
    for slot in range(inputs or 0):
        current[slot].append(_Value(slot, 0, sizes[slot]))
    born: list[_Value] = []
    made, overwritten = set(), set()
    is_all_known = follows_known = inputs is not None
    for operation in operations:
        if operation is None:
            current.clear()
            is_all_known = follows_known = False
            continue
        read = []
        for access in operation:
            place, held = access.value, current[access.value.slot]
            under = [value for value in held if value.overlaps(place)]
            same = under[0] if under and under[0].lies_at(place) else None
            if access.is_copy and not access.writes and under and under[0].holds(place):
                same, access.offset = under[0], place.start - under[0].start
            if place.end > sizes[place.slot]:
                raise _Unsound
            # Whatever overwrites unread bytes may be accumulating into them.
            if same and (not access.writes or same.is_unread or same in read):
                access.value = same
            elif any(value in read for value in under) if access.writes else under or is_all_known:
                raise _Unsound
            else:
                held[:] = [value for value in held if value not in under] + [place]
                born.append(place)
                # An unknown operation may have cleared what the next one accumulates into.
                if access.writes and follows_known:
                    made.add(place)
                overwritten.update(x for x in under if not access.is_copy or place.holds(x))
            access.value.is_unread = access.writes
            if not access.writes:
                read.append(access.value)
        follows_known = True
    if not is_all_known:
        return [value for value in born if value in made and value in overwritten]
    results = {value for slot in range(len(sizes) - 1) for value in current[slot]}
    if any(value.end - value.start != sizes[value.slot] for value in results):
        raise _Unsound
    return [value for value in born if value not in results]


def _spread(temporaries: list[_Value], scratch: int, scratch_size: int) -> int:
    """Gives small values room of their own, as XLA's reuse of memory orders unrelated kernels."""
    limit = scratch_size + _MAX_EXTRA_SCRATCH
    for value in sorted(temporaries, key=lambda value: value.end - value.start):
        start = -(-scratch_size // _ALIGNMENT) * _ALIGNMENT
        end = start + value.end - value.start
        if end > limit:
            break
        value.slot, value.start, value.end, scratch_size = scratch, start, end, end
        value.is_alone = True
    return scratch_size


def _dependencies(operations: list[_Operation]) -> list[set[int]]:
    # For each slot and each value in it: its latest writer, and the readers since.
    users: defaultdict[Any, dict[_Value, list[tuple[int, bool]]]] = defaultdict(dict)
    dependencies: list[set[int]] = []
    barrier: list[int] = []
    for index, operation in enumerate(operations):
        if operation is None:
            dependencies.append(set(range(barrier[0] if barrier else 0, index)))
            users.clear()
            barrier = [index]
            continue
        needed = set(barrier)
        for access in operation:
            value = access.value
            in_slot = users[value if value.is_alone else value.slot]
            for other in [other for other in in_slot if other.overlaps(value)]:
                needed.update(user for user, wrote in in_slot[other] if wrote or access.writes)
                if access.writes and value.holds(other):
                    del in_slot[other]
            in_slot.setdefault(value, []).append((index, access.writes))
        dependencies.append(needed - {index})
    return dependencies


def _schedule(
    operations: list[_Operation], dependencies: list[set[int]], is_in_body: bool
) -> list[tuple[int, int]] | None:
    """Puts each operation in the lane where it can start first. None if that gains too little."""
    lanes: list[int] = []
    ends: list[float] = []
    tails: list[int | None] = [None] * _LANES
    chain_time = 0.0
    for index, (operation, needed) in enumerate(zip(operations, dependencies, strict=True)):
        nbytes = sum(access.value.end - access.value.start for access in operation or ())
        duration = costs.KERNEL + costs.KERNEL_BYTE * nbytes
        duration += costs.KERNEL_WAIT * (index - 1 in needed)
        chain_time += duration
        options = []
        for lane, tail in enumerate(tails):
            free = costs.LANE_CROSSING * (lane > 0) if tail is None else ends[tail]
            ready = (ends[each] + costs.LANE_CROSSING * (lanes[each] != lane) for each in needed)
            # Of two lanes that are equally good, the fuller one leaves the other free.
            options.append((max(free, max(ready, default=0)), -free, lane))
        start, _, lane = min(options)
        if (tail := tails[lane]) is not None:
            needed.add(tail)
        lanes.append(lane)
        ends.append(start + duration)
        tails[lane] = index
    launch = (costs.LAUNCH_IN_BODY if is_in_body else costs.LAUNCH_IN_LANES) * len(ends)
    if max(*ends, launch) > costs.LANES_WORTH_IT * chain_time:
        return None
    return _fewest_edges(dependencies)


def _fewest_edges(dependencies: list[set[int]]) -> list[tuple[int, int]]:
    ancestors: list[int] = []  # Sets, as bits.
    edges = []
    for index, needed in enumerate(dependencies):
        reached = 0
        for earlier in sorted(needed, reverse=True):
            if not reached >> earlier & 1:
                edges.append((earlier, index))
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
    return edges
