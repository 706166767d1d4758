"""What the passes share: tracing a subgraph again, and building its branches and loops anew."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._base import internals, owners
from ..._base.types import Aval, Equation, Jaxpr, Leaf, Origin
from ..._compile import Subgraph, equations
from ..._compile.subgraph import typed
from ..operations import interpret, stage, with_weak_type
from .harmless import Harmless, has_only_arrays

T = TypeVar("T")


def can_rebuild(subgraph: Subgraph) -> bool:
    """Tracing again would narrow 64-bit values while x64 is off, and could move placed data."""
    visits = list(equations.walk(subgraph.live.jaxpr))
    if any(equations.refusal(visit, {}) == equations.PLACES_DATA for visit in visits):
        return False
    atoms = (x for visit in visits for x in (*visit.equation.invars, *visit.equation.outvars))
    return subgraph.is_storable and not equations.has_wide_values(atoms)


class Rebuilder:
    """Traces a subgraph again. A pass overrides the methods for what it changes.

    It opens each call, branch and loop that it `wants`, and leaves the others as they are. `state`
    holds values of the pass's own, which are carried through all branches and loops.
    """

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph, self.harmless = subgraph, Harmless(subgraph.target.device)
        self.state: list[Leaf] = []
        self.notes: dict[str, None] = {}
        """What has been changed, in order, for `gtrees.explain`."""
        self._origin: Origin | None = None

    def rebuilt(self) -> Jaxpr:
        """Returns a jaxpr with the subgraph's inputs. The final state follows its outputs."""
        (jaxpr, consts, used), whole = self.subgraph.live, self.subgraph.jaxpr

        def function(*arrays: Leaf) -> list[Leaf]:
            inputs = [array for array, is_used in zip(arrays, used, strict=True) if is_used]
            results = self.call(jaxpr, inputs, consts)
            return [*map(with_weak_type, results, whole.out_avals), *self.state]

        return stage(self.subgraph.target.name, function, whole.in_avals)

    def wants(self, equation: Equation) -> bool:
        raise NotImplementedError

    def call(
        self, jaxpr: Jaxpr, inputs: Sequence[Leaf], consts: Sequence[Any] | None = None
    ) -> list[Leaf]:
        own: Sequence[Any] = getattr(jaxpr, "consts", ())
        return interpret(
            jaxpr, own if consts is None else consts, inputs, self._apply, lambda _, value: value
        )

    def _apply(self, equation: Equation, operands: list[Leaf]) -> Sequence[Leaf]:
        caller = self._origin
        self._origin = origin = internals.origin_of(equation, caller)
        with internals.resume_origin(*origin):
            results = self._open(equation, operands) if self.wants(equation) else None
            results = self.keep(equation, operands) if results is None else results
        self._origin = caller
        return results

    def _open(self, equation: Equation, operands: list[Leaf]) -> Sequence[Leaf] | None:
        if (body := internals.body_of_call(equation)) is not None:
            return self.call(body, internals.inputs_of_call(equation, operands))
        if not has_only_arrays(equation):
            return None
        if branches := internals.branches_of_cond(equation):
            return self.cond(equation, branches, operands[0], operands[1:])
        if loop := internals.parts_of_while(equation):
            # JAX runs a batched test twice on each trip, and so its effects too.
            is_tested_twice = loop.test.effects and loop.test.out_avals[0].shape
            return None if is_tested_twice else self._while(loop, operands)
        if scan := internals.parts_of_scan(equation):
            return self._scan(scan, operands)
        return None

    def note(self, what: str, change: str) -> None:
        """Notes a change to the equation that is being rebuilt."""
        assert self._origin is not None
        self.notes[f"`{what}` ({owners.line_of(self._origin)}) {change}"] = None

    def keep(self, equation: Equation, operands: Sequence[Leaf]) -> Sequence[Leaf]:
        """Traces an equation that is not opened."""
        return internals.bind(equation.primitive, operands, equation.params)

    def cond(
        self, equation: Equation, branches: Sequence[Jaxpr], index: Leaf, inputs: list[Leaf]
    ) -> Sequence[Leaf]:
        return self.switch(index, [functools.partial(self.call, x, inputs) for x in branches])

    def switch(self, index: Leaf, branches: Sequence[Callable[[], T]]) -> T:
        self.state, results = lax.switch(index, list(map(self._with_state, branches)), self.state)
        return results

    def trips_at_once(self, loop: internals.While) -> int:
        """How many of a loop's trips make one trip of the rebuilt loop."""
        return 1

    def unroll(self, scan: internals.Scan) -> int | bool:
        """The same for a `scan`."""
        return scan.options["unroll"]

    def may_go_on(self, state: list[Leaf], wants_to: Leaf) -> Leaf:
        """Whether a rebuilt loop makes another trip."""
        return wants_to

    def _while(self, loop: internals.While, operands: list[Leaf]) -> Sequence[Leaf]:
        """The test's answer becomes a carry, so that the test too can change the state."""
        for_test, for_trip, first = _split(operands, loop.of_test, loop.of_trip)
        count, is_tested = self.trips_at_once(loop), internals.prune(loop.test).used[loop.of_test :]

        def tested(carries: Sequence[Leaf]) -> tuple[Leaf, Sequence[Leaf]]:
            pairs = zip(carries, is_tested, strict=True)
            carries = _as_carries([_rounded(x) if used else x for x, used in pairs], loop.trip)
            return self.call(loop.test, [*for_test, *carries])[0], carries

        def trips(goes_on: Leaf, carries: Sequence[Leaf]) -> tuple[Leaf, Sequence[Leaf]]:
            for number in range(count):
                if number > 0:
                    # Trips then round as they did apart, and all carries obey the same answer.
                    goes_on, carries = lax.optimization_barrier((goes_on, carries))
                new = self.call(loop.trip, [*for_trip, *carries])
                is_batched = np.ndim(goes_on) > 0
                if number > 0 or is_batched:
                    new = [select(goes_on, each) for each in zip(carries, new, strict=True)]
                still, carries = tested(new)
                # A member of a batch that has stopped may start again, if its test holds a
                # collective. Only a whole loop stays ended.
                goes_on = still if number == 0 or is_batched else lax.bitwise_and(goes_on, still)
            return goes_on, carries

        def test(carry: Any) -> Leaf:
            state, (goes_on, _) = carry
            return self.may_go_on(state, lax.reduce_or(goes_on, range(np.ndim(goes_on))))

        start = tested(first)
        self.state, (_, last) = lax.while_loop(
            test, lambda carry: self._with_state(trips)(carry[0], *carry[1]), (self.state, start)
        )
        return last

    def _scan(self, scan: internals.Scan, operands: list[Leaf]) -> Sequence[Leaf]:
        constants, first, along = _split(operands, scan.constants, scan.carries)
        options: dict[str, Any] = scan.options | {"unroll": self.unroll(scan)}

        def trip(carry: Any, slices: list[Leaf]) -> Any:
            state, results = self._with_state(self.call)(
                carry[0], scan.trip, [*constants, *carry[1], *slices]
            )
            carries = results[: scan.carries]
            if options != scan.options:
                carries = list(map(_rounded, carries))
            return (state, _as_carries(carries, scan.trip)), results[scan.carries :]

        start = self.state, _as_carries(first, scan.trip)
        (self.state, last), stacked = lax.scan(trip, start, along, **options)
        return [*last, *stacked]

    def _with_state(self, function: Callable[..., T]) -> Callable[..., tuple[list[Leaf], T]]:
        """Returns a function that takes the state before its arguments, and returns it too."""

        def with_state(state: list[Leaf], *arguments: Any) -> tuple[list[Leaf], T]:
            self.state = state
            results = function(*arguments)
            return self.state, results

        return with_state


def select(index: Leaf, choices: Sequence[Leaf]) -> Leaf:
    """The index is a scalar, or has the leading dimensions of the choices."""
    if all(each is choices[0] for each in choices):
        return choices[0]
    if rank := np.ndim(index):
        index = lax.broadcast_in_dim(index, np.shape(choices[0]), range(rank))
    return lax.select_n(index, *choices)


def zeros_for(equation: Equation) -> list[Leaf]:
    """Returns stand-ins for the results of an equation that is not run."""
    return [zeros_like(each.aval) for each in equation.outvars]


def zeros_like(aval: Aval) -> Leaf:
    data = internals.physical_aval(aval)
    return typed(jnp.zeros(data.shape, data.dtype), aval)


def _rounded(value: Leaf) -> Leaf:
    """Has a carry stored before it is used, as it was between two trips.

    XLA may otherwise compute it anew for each use, and round it differently each time.
    """
    is_integer = jnp.issubdtype(jax.typeof(value).dtype, np.integer)
    return value if is_integer else lax.optimization_barrier(value)


def _split(items: list[Leaf], first: int, second: int) -> tuple[list[Leaf], ...]:
    return items[:first], items[first : first + second], items[first + second :]


def _as_carries(values: Sequence[Leaf], trip: Jaxpr) -> list[Leaf]:
    """JAX would trace the trip a second time if a carry's weak type changed."""
    return list(map(with_weak_type, values, trip.out_avals))
