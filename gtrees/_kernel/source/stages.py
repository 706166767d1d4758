"""Renders a stage: the loop over its elements, and what each lane does with one."""

import contextlib
from collections.abc import Iterator, Sequence

from ..graph import INDEX, Kind, Node, Value
from ..schedule import reductions
from ..schedule.steps import WARP, Mode, Reach, Stage, Team
from ..schedule.storage import MOST_ELEMENTS_IN_A_LANE
from . import spelling
from .elements import Elements
from .writer import Index, Number, Writer, total

_MOST_TERMS_SPELLED_OUT = 16
_MOST_SPELLED_OUT = 2048
_MOST_INSTRUCTIONS_UNROLLED = 384


class Stages:
    """The elements of an array in registers are spelled out, so that their indices are known."""

    def __init__(self, team: Team, writer: Writer, elements: Elements) -> None:
        self._team, self._writer, self._elements = team, writer, elements

    def render(self, stages: Sequence[Stage]) -> None:
        """Takes one stage, or several that `can_share_a_loop`."""
        first = stages[0]
        if isinstance(first.work, Node) and first.work.kind is Kind.REDUCE and first.group > 1:
            self._writer.known.clear()
            self._shared_reduction(first, first.work)
            return
        for flat in self._positions(first, sum(each.instructions for each in stages)):
            for stage in stages:
                # The stage before may have overwritten what was loaded.
                self._writer.known.clear()
                self._element(stage, flat)

    def _positions(self, stage: Stage, instructions: float) -> Iterator[Number]:
        """Yields inside the loop that it opens, once for each copy of the loop's body."""
        writer, lanes, size = self._writer, self._team.lanes, stage.size
        unroll = copies_of(instructions, 4)
        if stage.mode is Mode.SPREAD and size > lanes * MOST_ELEMENTS_IN_A_LANE:
            with writer.count("lane", size, lanes, unroll) as flat:
                yield flat
        elif stage.mode is Mode.SPREAD:
            with self._own_elements(size) as flat:
                yield flat
        else:
            with writer.block("if (lane == 0)") if stage.mode is Mode.FIRST else _NO_BLOCK:
                if size <= self._team.small:
                    yield from range(size)
                else:
                    with writer.count(0, size, 1, unroll) as flat:
                        yield flat

    @contextlib.contextmanager
    def _own_elements(self, size: int) -> Iterator[str]:
        """Opens a loop that is wholly unrolled, as a lane keeps these elements in registers."""
        writer, lanes = self._writer, self._team.lanes
        with contextlib.ExitStack() as stack:
            self._elements.round, flat = 0, "lane"
            if (rounds := -(-size // lanes)) > 1:
                self._elements.round = stack.enter_context(writer.count(0, rounds, 1, rounds))
                flat = writer.let(INDEX, f"lane + {self._elements.round} * {lanes}")
            if size % lanes:
                stack.enter_context(writer.block(f"if ({flat} < {size})"))
            yield flat

    def _element(self, stage: Stage, flat: Number) -> None:
        elements, work = self._elements, stage.work
        if isinstance(work, Node) and work.kind is Kind.SCATTER:
            self._scatter(stage, work, self._writer.unflattened(flat, work.operands[1].shape))
            return
        index = self._writer.unflattened(flat, stage.targets[0].shape)
        if isinstance(work, Value):
            results = [elements.get(work, index)]
        elif work.kind is Kind.REDUCE:
            results = self._partial_results(stage, work, index, 0)
        else:
            results = [elements.compute(work, index)]
        for target, result in zip(stage.targets, results, strict=True):
            elements.store(target, index, result)

    def _scatter(self, stage: Stage, node: Node, index: Index) -> None:
        elements, (target,), (_, update, valid, *starts) = (
            self._elements,
            stage.targets,
            node.operands,
        )
        steps = [0 if axis is None else index[axis] for axis in node.detail.axes]
        place, new = elements.shifted(starts, steps, index), elements.get(update, index)
        is_valid = elements.get(valid, index)
        with _NO_BLOCK if is_valid == "true" else self._writer.block(f"if ({is_valid})"):
            if function := node.detail.function:
                both, dtype = [elements.load(target, place), new], target.dtype
                new = self._writer.let(dtype, spelling.function(function, both, dtype, dtype))
            elements.store(target, place, new)

    def _shared_reduction(self, stage: Stage, node: Node) -> None:
        """All lanes of a warp take part in its shuffles, so spare ones repeat the last element."""
        writer, group, size, lanes = self._writer, stage.group, stage.size, self._team.lanes
        groups = (lanes if stage.mode is Mode.SPREAD else WARP) // group
        with writer.count(0, size, groups) if size > groups else contextlib.nullcontext(0) as first:
            own = total([first, f"(lane / {group} % {groups})"])
            flat = 0 if size == 1 else writer.let(INDEX, f"{own} < {size} ? {own} : {size - 1}")
            index = writer.unflattened(flat, stage.targets[0].shape)
            results = self._partial_results(stage, node, index, f"(lane % {group})")
            for power in range(group.bit_length() - 1):
                others = self._from_lane(stage, results, f"lane ^ {2**power}")
                results = self._elements.combine(node.detail.combiner, [*results, *others])
            if stage.mode is Mode.SPREAD:
                with writer.block(f"if (lane % {group} == 0 && {own} < {size})"):
                    self._store(stage, index, results)
                return
            # Lanes that added in different orders could disagree, and then take different ways.
            for flat in range(size):
                index = writer.unflattened(flat, stage.targets[0].shape)
                self._store(stage, index, self._from_lane(stage, results, flat * group))

    def _from_lane(self, stage: Stage, results: Sequence[str], lane: Number) -> list[str]:
        pairs = zip(stage.targets, results, strict=True)
        return [self._writer.let(target.dtype, f"from_lane({x}, {lane})") for target, x in pairs]

    def _store(self, stage: Stage, index: Index, results: Sequence[str]) -> None:
        for target, result in zip(stage.targets, results, strict=True):
            self._elements.store(target, index, result)

    def _partial_results(self, stage: Stage, node: Node, index: Index, first: Number) -> list[str]:
        """Combines the terms from `first` on, in steps of the stage's group."""
        writer, elements, count = self._writer, self._elements, len(node.results)
        results = [elements.get(each) for each in node.operands[count:]]
        terms, dtypes = reductions.length(node), [each.dtype for each in node.results]
        copies = stage.size if stage.size <= self._team.small else 1
        is_short = terms <= _MOST_TERMS_SPELLED_OUT or node.operands[0].size <= self._team.small
        if (
            stage.group == 1
            and is_short
            and copies * terms * stage.instructions <= _MOST_SPELLED_OUT
        ):
            for term in range(terms):
                results = self._with_term(node, index, term, results)
            return results
        sums = [writer.name("s") for _ in results]
        for name, dtype, result in zip(sums, dtypes, results, strict=True):
            writer.line(f"{spelling.type_name(dtype)} {name} = {result};")
        with self._terms(stage, first, terms) as term:
            news = self._with_term(node, index, term, sums)
            news = list(map(writer.let, dtypes, news)) if count > 1 else news
            for name, new in zip(sums, news, strict=True):
                writer.line(f"{name} = {new};")
        return sums

    @contextlib.contextmanager
    def _terms(self, stage: Stage, first: Number, terms: int) -> Iterator[Number]:
        writer, group = self._writer, stage.group
        reads_own = any(each.reach is Reach.OWN and not each.writes for each in stage.accesses)
        if reads_own and terms <= WARP * MOST_ELEMENTS_IN_A_LANE:
            with self._own_elements(terms) as term:
                yield term
            return
        rounds = -(-terms // group)
        copies = stage.size if group == 1 and stage.size <= self._team.small else 1
        with writer.count(0, rounds, 1, copies_of(copies * stage.instructions, rounds)) as number:
            term = number if group == 1 else writer.let(INDEX, f"{first} + {number} * {group}")
            with writer.block(f"if ({term} < {terms})") if terms % group else _NO_BLOCK:
                yield term

    def _with_term(self, node: Node, index: Index, term: Number, sums: Sequence[str]) -> list[str]:
        (axes, combiner, _), shape = node.detail, node.operands[0].shape
        kept, reduced = iter(index), self._writer.unflattened(term, tuple(shape[d] for d in axes))
        full = tuple(reduced[axes.index(d)] if d in axes else next(kept) for d in range(len(shape)))
        if not index:
            full = self._writer.unflattened(term, shape)
        terms = [self._elements.get(each, full) for each in node.operands[: len(sums)]]
        return self._elements.combine(combiner, [*sums, *terms])


_NO_BLOCK = contextlib.nullcontext()


def can_share_a_loop(earlier: Stage, later: Stage) -> bool:
    """Without a barrier between them, each lane depends only on its own element of the earlier."""
    writes = (access for each in (earlier, later) for access in each.accesses if access.writes)
    are_alike = earlier.mode is later.mode is Mode.SPREAD and earlier.size == later.size
    return are_alike and not later.waits and all(each.reach is Reach.OWN for each in writes)


def copies_of(instructions: float, most: int) -> int:
    """Returns how many copies of a loop's body are worth their time to compile."""
    affordable = int(_MOST_INSTRUCTIONS_UNROLLED / (instructions + 1))
    return most if most <= affordable else 1 << max(affordable.bit_length() - 1, 0)
