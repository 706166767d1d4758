"""Finds the program for a stretch without making a jaxpr of it, if an equal one has been seen."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .. import _ops
from .._base import forks, internals
from .._base.stats import Tally
from .._base.types import Aval, Leaf
from .._compile import Placement, Shelf, Subgraph, Target, store
from .._plan import draws, places, program_for
from .._plan.operations import Value, stage, with_weak_type
from .stretch import Role, Stretch, apply_with_numbers


class Job(NamedTuple):
    """A stretch, and what is wanted of it."""

    stretch: Stretch
    outputs: tuple[int, ...]  # Slots.
    donated: tuple[int, ...]  # Indices among its registers.


class Variant:
    """A job's program in which the numbers `opened` are inputs, and the others are compiled in.

    It takes the stretch's registers, its arrays, a vector of numbers for each dtype, and its keys.
    """

    def __init__(
        self, target: Target, job: Job, opened: frozenset[int], shelf: Shelf, tally: Tally
    ) -> None:
        stretch = job.stretch
        self.opened, self._vectors = opened, _group_by_dtype(stretch.numbers, opened)
        self._first = self._pack(stretch)
        passed = [*stretch.having(Role.REGISTER), *stretch.having(Role.ARRAY)]
        avals = [*(value.aval for value in passed), *map(jax.typeof, self._first)]
        refs = [
            i for i, slot in enumerate(job.outputs) if internals.is_ref(stretch.values[slot].aval)
        ]
        needs_x64 = any(_is_narrowed(value.aval) for value in stretch.values)
        placement = None if needs_x64 else _placement(target, job, passed)
        if needs_x64 or refs:
            target = target._replace(reason="it turns on x64" if needs_x64 else "it makes a Ref")
        elif placement is None and any(_is_placed(x.constant, target) for x in passed):
            reason = "it closes over an array that is committed to a device; pass that in"
            target = target._replace(reason=target.reason or reason)
        self._advances = placement is None and draws.advances(target)
        with jax.enable_x64(needs_x64 or jax.config.read("jax_enable_x64")):
            jaxpr = stage(target.name, _as_function(job, self._vectors), avals)
            jaxpr = draws.take_keys(target.name, jaxpr, self._advances)
        donated = () if placement else job.donated
        subgraph = Subgraph(target, jaxpr, donated, placement=placement, refs=refs)
        self.program = program_for(subgraph, shelf, tally)
        # Any device can read numbers from the host.
        put = (lambda x: x) if placement else (lambda x: internals.put(x, target.device, False))
        self._resident = list(map(put, self._first))

    def numbers_for(self, stretch: Stretch) -> list[Leaf]:
        """A vector that the loop never changes stays on the device, and others are uploaded."""
        triples = zip(self._pack(stretch), self._first, self._resident, strict=True)
        return [kept if new.tobytes() == old.tobytes() else new for new, old, kept in triples]

    def draws_for(self, stretch: Stretch) -> _ops.Draws | None:
        return draws.sources_of(stretch.draws, self.program.subgraph.target, self._advances)

    def _pack(self, stretch: Stretch) -> list[np.ndarray]:
        return [np.stack([stretch.numbers[index] for index in vector]) for vector in self._vectors]


class Family:
    """The variants of equal jobs: at most three, each with more open numbers than the last."""

    def __init__(self, stretch: Stretch) -> None:
        self._first = [number.tobytes() for number in stretch.numbers]
        self._variants: list[Variant] = []
        self.lock = forks.new_lock()
        """A thread holds this from `find` to `add`."""

    @staticmethod
    def of(target: Target, job: Job, shelf: Shelf) -> "Family":
        key = target, job.stretch.key(), job.outputs, job.donated
        shelf.note_use(family := store.get(key, lambda: Family(job.stretch)))
        return family

    def find(self, stretch: Stretch) -> Variant | None:
        changed = self._changed(stretch)
        return next((variant for variant in self._variants if changed <= variant.opened), None)

    def add(
        self, stretch: Stretch, is_in_loop: bool, make: Callable[[frozenset[int]], Variant]
    ) -> Variant:
        """In and after a loop any scalar may be its counter, so those are open from the start."""
        opened = self._changed(stretch)
        if is_in_loop or self._variants:
            opened |= frozenset(stretch.number_of_slot.values())
        if len(self._variants) > 1:
            opened = frozenset(range(len(self._first)))
        self._variants.append(make(opened))
        return self._variants[-1]

    def _changed(self, stretch: Stretch) -> frozenset[int]:
        pairs = enumerate(zip(self._first, stretch.numbers, strict=True))
        return frozenset(index for index, (first, number) in pairs if first != number.tobytes())


def usable_donations(stretch: Stretch, outputs: Sequence[int], offered: set[int]) -> list[int]:
    """Of the registers on offer, returns the indices of those whose memory an output can take."""

    def kind(aval: Aval) -> Hashable:
        return getattr(aval, "shape", None), getattr(aval, "dtype", None)

    wanted = Counter(kind(stretch.values[slot].aval) for slot in outputs)
    usable = []
    for index, value in enumerate(stretch.having(Role.REGISTER)):
        if value.register in offered and wanted[kind(value.aval)] > 0:
            wanted[kind(value.aval)] -= 1
            usable.append(index)
    return usable


def _group_by_dtype(numbers: Sequence[np.ndarray], opened: frozenset[int]) -> list[list[int]]:
    groups: dict[np.dtype, list[int]] = {}
    for index in sorted(opened):
        groups.setdefault(numbers[index].dtype, []).append(index)
    return list(groups.values())


def _as_function(job: Job, vectors: list[list[int]]) -> Callable[..., list[Leaf]]:
    stretch, numbers = job.stretch, job.stretch.numbers
    passed = [
        x.slot for role in (Role.REGISTER, Role.ARRAY) for x in stretch.sources if x.role is role
    ]

    def function(*arguments: Leaf) -> list[Leaf]:
        opened = {
            index: jax.lax.index_in_dim(vector, position, keepdims=False)
            for vector, members in zip(arguments[len(passed) :], vectors, strict=True)
            for position, index in enumerate(members)
        }
        slots = dict(zip(passed, arguments, strict=False))
        for slot, role, aval, _ in stretch.sources:
            if role in (Role.FIXED, Role.NUMBER):
                constant = opened.get(
                    stretch.number_of_slot.get(slot, -1), stretch.values[slot].constant
                )
                slots[slot] = with_weak_type(constant, aval)
        for index, operation in enumerate(stretch.operations):
            inputs = [slots[slot] for slot in operation.inputs]
            own = stretch.numbers_of_operation.get(index, ())
            if opened.keys().isdisjoint(own):
                results = operation.evaluate(inputs)
            else:
                given = [opened.get(each, numbers[each]) for each in own]
                results = [apply_with_numbers(operation, inputs[0], given)]
            slots.update(zip(operation.outputs, results, strict=True))
        is_ref = {slot: internals.is_ref(stretch.values[slot].aval) for slot in job.outputs}
        return [slots[slot][...] if is_ref[slot] else slots[slot] for slot in job.outputs]

    return function


def _placement(target: Target, job: Job, inputs: Sequence[Value]) -> Placement | None:
    """Returns None unless the stretch uses several devices, in a way that gtrees can follow."""
    stretch, values = job.stretch, job.stretch.values
    is_ordinary = (
        all(value.device is None for value in values)
        or not all(internals.is_shaped(value.aval) for value in values)
        or any(places.shards(each.primitive, each.params) for each in stretch.operations)
    )
    outputs = tuple(values[slot].device for slot in job.outputs)
    return None if is_ordinary else Placement(tuple(x.device for x in inputs), outputs, target.home)


def _is_placed(constant: Leaf, target: Target) -> bool:
    return getattr(constant, "committed", False) and not target.committed


def _is_narrowed(aval: Aval) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and jax.dtypes.canonicalize_dtype(dtype) != dtype
