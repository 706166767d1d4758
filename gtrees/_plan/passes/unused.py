"""Takes out the loops that no result depends on, as XLA would under `jax.jit`.

JAX removes dead equations itself, but 0.11 and earlier take every carry of a `while` to be needed.
So a loop that feeds only an unused carry reaches XLA, which drops it. A capture, a piece or an
attempt would run it, and it might never end.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from ..._base import internals
from ..._base.types import Equation, Jaxpr, Leaf
from ..._compile import Subgraph, equations
from .harmless import has_only_arrays
from .rebuild import Rebuilder, can_rebuild, zeros_for


def without_unused_loops(subgraph: Subgraph) -> Subgraph:
    """Returns a subgraph with the same results, or the same one if it needs all of its loops."""
    jaxpr = subgraph.live.jaxpr
    loops = [visit for visit in equations.walk(jaxpr) if visit.name in equations.LOOPS]
    if len(loops) < 2 or all(visit.name != "while" for visit in loops):
        return subgraph
    pruner = _Pruner(subgraph, Liveness(jaxpr).needed)
    if not any(map(pruner.has_unused_loop, jaxpr.eqns)) or not can_rebuild(subgraph):
        return subgraph
    return subgraph.rewritten(pruner.rebuilt(), pruner.notes)


class Liveness:
    """Follows a jaxpr's results back to the equations that they depend on.

    An inner jaxpr may be called in several places. What one of them needs, all of them compute.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.needed: set[int] = set()
        """The ids of the equations that have an effect, or that a result depends on."""
        self._live: set[int] = set()
        count = None
        while count != len(self._live):
            count = len(self._live)
            self._inputs_read(jaxpr, [True] * len(jaxpr.outvars))

    def is_live(self, variable: Any) -> bool:
        return id(variable) in self._live

    def _are_live(self, variables: Iterable[Any]) -> list[bool]:
        return list(map(self.is_live, variables))

    def _inputs_read(self, jaxpr: Jaxpr, wanted: Sequence[bool]) -> list[bool]:
        """Takes a flag for each of the jaxpr's results, and returns one for each of its inputs."""
        jaxpr = internals.open_jaxpr(jaxpr)
        self._live |= _ids(jaxpr.outvars, wanted)
        for equation in reversed(jaxpr.eqns):
            results = self._are_live(equation.outvars)
            if any(results) or equation.effects:
                self.needed.add(id(equation))
                self._live |= _ids(equation.invars, self._operands_read(equation, results))
        return self._are_live(jaxpr.invars)

    def _operands_read(self, equation: Equation, wanted: list[bool]) -> list[bool]:
        positions = range(len(equation.invars))
        if (body := internals.body_of_call(equation)) is not None:
            passed = internals.passed_to_call(equation, positions)
            read = {i for i, x in zip(passed, self._inputs_read(body, wanted), strict=True) if x}
            return [i in read for i in positions]
        if branches := internals.branches_of_cond(equation):
            of_branches = [self._inputs_read(each, wanted) for each in branches]
            return [True, *map(any, zip(*of_branches, strict=True))]
        if loop := internals.parts_of_while(equation):
            tested = self._inputs_read(loop.test, [True])
            carries = _either(wanted, tested[loop.of_test :])
            return tested[: loop.of_test] + self._round(loop.trip, loop.of_trip, carries, [])
        if scan := internals.parts_of_scan(equation):
            carries, stacked = wanted[: scan.carries], wanted[scan.carries :]
            return self._round(scan.trip, scan.constants, carries, stacked)
        visits = equations.walk_from(equations.Visit(equation, 1))
        self.needed.update(id(visit.equation) for visit in visits)
        return [True] * len(positions)

    def _round(self, trip: Jaxpr, first: int, carries: list[bool], rest: list[bool]) -> list[bool]:
        """Goes round a loop once. A carry that a trip has been found to read is wanted too."""
        end = first + len(carries)
        carries = _either(carries, self._are_live(internals.open_jaxpr(trip).invars[first:end]))
        read = self._inputs_read(trip, carries + rest)
        return read[:first] + _either(carries, read[first:end]) + read[end:]


class _Pruner(Rebuilder):
    """Opens what holds an unused loop. There, zeros stand for all that is not needed."""

    def __init__(self, subgraph: Subgraph, needed: set[int]) -> None:
        super().__init__(subgraph)
        self._needed = needed

    def has_unused_loop(self, equation: Equation) -> bool:
        if id(equation) not in self._needed:
            visits = equations.walk_from(equations.Visit(equation, 1))
            return any(visit.name in equations.LOOPS for visit in visits)
        body = internals.body_of_call(equation)
        inner = internals.inner_jaxprs(equation) if body is None else [body]
        return any(self.has_unused_loop(each) for jaxpr in inner for each in jaxpr.eqns)

    def wants(self, equation: Equation) -> bool:
        return id(equation) in self._needed and self.has_unused_loop(equation)

    def keep(self, equation: Equation, operands: Sequence[Leaf]) -> Sequence[Leaf]:
        if id(equation) in self._needed or not has_only_arrays(equation):
            return super().keep(equation, operands)
        if self.has_unused_loop(equation):
            self.note(equation.primitive.name, "is left out, as no result depends on it")
        return zeros_for(equation)


def _ids(variables: Iterable[Any], flags: Iterable[bool]) -> set[int]:
    return {id(variable) for variable, flag in zip(variables, flags, strict=True) if flag}


def _either(first: Iterable[bool], second: Iterable[bool]) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]
