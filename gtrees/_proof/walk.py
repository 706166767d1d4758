"""Goes through all that some roots can reach, and writes the watch's steps as it goes.

An object is either *copied* or *shared*. The watch accepts any object of the same form in place of
a copied one, and the arrays in it are leaves. A shared object must stay the very same, arrays and
all. That holds for what a class can reach, and for whatever JAX knows by its identity.
"""

import dataclasses
import enum
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _ops
from .._base import internals
from .._base.array import ARRAY_TYPES
from .._base.stand_ins import original_of
from .._ops import WatchStep as Step
from . import lists
from .code import Unproved
from .copies import MISSING, Node, kept
from .foreign import is_foreign
from .host import HostValues
from .strays import Codes
from .trees import is_compared_by_value, metadata

_MAX_STEPS = 1 << 16
_MAX_BYTES_COMPARED = 1 << 20

# These take an object to equal itself without asking, so one NaN must not get two copies.
_SEARCHES = ("==", "count", "index")
# NumPy and JAX read these of any object that they are given.
_DUCK_NAMES = (*dir(np.ndarray), "__jax_array__", "aval", "keys", "sharding", "weak_type")
_CALLED_PARTS = ("__func__", "__self__", "_fun", "func")

_getter = functools.cache(operator.attrgetter)


class Spot(NamedTuple):
    """Where a value was found."""

    place: int
    """The watch has it in the place with this number."""
    label: str
    where: str | None = None
    """The line that has led to it."""
    is_shared: bool = False
    is_given: bool = False
    """Whether it is an argument or in a closure, and so is likely to differ from call to call."""
    is_unseen: bool = False
    """Whether JAX cannot have a trace of it, if it is a function."""
    is_in_tree: bool = False
    """Whether it may be a pytree's metadata, which the results will hold too."""
    is_inert: bool = False
    """Whether it only describes an object, by naming the class and the attributes of that."""
    constructs: bool = False
    """Whether it is a method that only ever gets an object which is being made."""

    def to(self, place: int, suffix: str, **changes: Any) -> "Spot":
        return self._replace(place=place, label=self.label + suffix, **changes)

    def refuse(self, what: str) -> Unproved:
        return Unproved(f"can reach `{self.label}`, {what}", self.where)


@dataclasses.dataclass
class Facts:
    """What holds for all the code. It only grows, and a walk that adds to it is repeated."""

    names: set[str] = dataclasses.field(default_factory=set)
    """The attributes that the code names, its strings, and its operators that may write."""
    shared: set[int] = dataclasses.field(default_factory=set)
    """The addresses of the objects that are shared anywhere."""
    of_libraries: set[str] = dataclasses.field(default_factory=lambda: set(_DUCK_NAMES))
    """The attributes that NumPy, JAX or a library's layer may read of any object."""
    called: set[type] = dataclasses.field(default_factory=set)
    """The classes whose constructors may run."""
    codes: Codes = dataclasses.field(default_factory=Codes)
    caches: bool = False
    formats: bool = False
    reads_all: bool = False
    """Whether to read even the methods that no code names, as nothing will notice if one runs."""

    def size(self) -> int:
        sets = self.names, self.of_libraries, self.shared, self.called, self.codes.read
        return sum(map(len, sets)) + self.caches + self.formats


class Walk:
    """Knows the kinds of value that hold no code. Its subclass knows the others."""

    def __init__(self, roots: int, facts: Facts, host: HostValues) -> None:
        self.facts, self.watch = facts, _ops.Watch()
        self.labels: list[str] = []
        self.on_host: dict[int, np.dtype | None] = {}
        self.needs: list[weakref.ref[Any]] = []
        self.has_rules = False
        self.own_names: set[str] = set()
        """The attributes of the objects that have been reached."""
        self.unwatched_names: set[str] = set()
        self.unwatched: list[weakref.ref[Any]] = []
        """The objects that could be given further attributes unseen."""
        """Those that somebody has given to an object of which only the identity is watched."""
        self.exposed: dict[type, Spot] = {}
        """The kinds of mutable object that a run could really change, as they are shared."""
        self.buffers: list[tuple[np.ndarray, np.ndarray]] = []
        self.held: dict[str, int] = {}
        self.subjects: list[str] = []
        self.draws = self.may_pin = False
        self._host, self._places, self._subject = host, roots, ""
        self._steps: dict[tuple[Step, int, int], int] = {}
        self._seen: dict[int, tuple[Any, int, Node]] = {}

    def visit_other(self, value: Any, spot: Spot) -> Node:
        raise NotImplementedError

    # ---- Writing steps

    def check(self, step: Step, place: int, operand: Any = None, fills: int = 0) -> int:
        """Adds a step, and returns the first of the places that it fills."""
        # The same step on the same place would only give the same answer again.
        known = (step, place, id(operand))
        if known in self._steps and step not in (Step.ARRAY, Step.LEAF_OF_TYPE):
            return self._steps[known]
        self._steps[known] = self._places
        self.subjects.append(self._subject)
        if len(self.subjects) > _MAX_STEPS:
            raise Unproved(f"can reach more than {_MAX_STEPS:,} variables and items")
        self.watch.add(step, place, operand)
        self._places += fills
        return self._places - fills

    def read(self, step: Step, place: int, operand: Any) -> int:
        return self.check(step, place, operand, fills=1)

    def constant(self, value: Any, label: str, where: str | None) -> Spot:
        return Spot(self.read(Step.CONSTANT, 0, value), label, where, is_shared=True)

    def watch_result(self, function: Callable[[Any], Any], argument: Any, value: Any) -> None:
        place = self.read(Step.CALL, self.read(Step.CONSTANT, 0, argument), function)
        self.check(Step.EQUAL, place, value)

    def watch_attribute(self, owner: Any, name: str, value: Any) -> None:
        self.watch_result(_getter(name), owner, value)

    def watch_defaults(self, function: Any, spot: Spot, is_own: bool = False) -> None:
        """`is_own` says that Python has written it as a constructor for a class of the user's."""
        defaults = lists.defaults_of(function)
        # A dataclass's constructor has the factories of its fields in its closure.
        defaults += lists.closure_of(function).values() if is_own else []
        if not defaults or not self.is_first(function):
            return
        place = self.read(Step.CONSTANT, 0, function)
        if positional := function.__defaults__:
            self.check(Step.SAME, self.read(Step.ATTRIBUTE, place, "__defaults__"), positional)
        if named := function.__kwdefaults__:
            self._watch_contents(self.read(Step.ATTRIBUTE, place, "__kwdefaults__"), named)
        for each in defaults:
            if is_foreign(each) or (is_own and not lists.is_sentinel(each)):
                self.visit(each, self.constant(each, function.__qualname__, spot.where))

    def watch_as_leaf(self, kind: type, spot: Spot) -> None:
        if internals.is_node(kind):
            raise spot.refuse(f"whose type {kind.__name__} has been given a pytree rule")
        self.watch_result(internals.is_node, kind, False)

    def _watch_contents(self, place: int, dictionary: dict[str, Any]) -> None:
        self.check(Step.CONTENTS, place, tuple(x for item in dictionary.items() for x in item))

    def watch_absence(self, cls: type, names: Iterable[str]) -> None:
        """Watches that neither the class nor a base gets a member of one of these names."""
        for base in cls.__mro__[:-1]:
            namespace = self.read(Step.CONSTANT, 0, *gc.get_referents(vars(base)))
            for name in names:
                self.check(Step.MISSING, self.read(Step.ITEM, namespace, name))

    def watch_class(self, cls: type) -> list[tuple[str, Any]]:
        """Watches which members a class has itself, and returns them."""
        (namespace,) = gc.get_referents(vars(cls))
        if self.is_first(namespace):
            self._watch_contents(self.read(Step.CONSTANT, 0, namespace), namespace)
        return list(namespace.items())

    # ---- Values

    def visit(self, value: Any, spot: Spot) -> Node:
        outer, self._subject = self._subject, spot.label
        node = self._visit(value, spot)
        self._subject = outer
        return node

    def _visit(self, value: Any, spot: Spot) -> Node:
        kind = type(value)
        if value is MISSING:
            self.check(Step.MISSING, spot.place)
            return kept(value)
        may_compare = kind in (*ARRAY_TYPES, np.ndarray) and not self.facts.names.isdisjoint(
            _SEARCHES
        )
        if may_compare and value.size == 1 and value.dtype.kind not in "biu":
            self.check(Step.DISTINCT, spot.place)
        if kind in ARRAY_TYPES and not spot.is_shared:
            return self._leaf(Step.ARRAY, None, spot)
        if kind in ARRAY_TYPES:
            self.held[spot.label] = id(value)
            self._note_unwatched(value)
            return self._shared(value, spot)
        if kind in (float, complex, np.ndarray) or (
            issubclass(kind, np.generic) and lists.is_constant(kind)
        ):
            return self._host_value(value, spot)
        if kind in (list, dict) and not self.is_first(value):
            self.exposed.setdefault(kind, spot)  # Its two copies would not share a write.
        elif kind in (list, dict) and not self.facts.names.isdisjoint(lists.WRITERS):
            self.check(Step.DISTINCT, spot.place)
        if kind in (tuple, list):
            return self.container(kind, self.elements(value, spot), spot)
        if kind is dict:
            return self._dictionary(value, spot)
        if issubclass(kind, np.dtype):
            self.check(Step.EQUAL, spot.place, value)
            return kept(value)
        if kind is jax.tree_util.PyTreeDef:
            self.check(Step.EQUAL, spot.place, value)
            inside = spot.to(self.read(Step.CALL, spot.place, metadata), "", is_shared=True)
            self.visit(metadata(value), inside._replace(is_inert=True))
            return kept(value)
        if self._is_fixed(value, spot):
            self.check(Step.SAME, spot.place, value)
            return kept(value)
        if record := lists.RECORDS.get(kind):
            return self._record(value, record, spot)
        return self.visit_other(value, spot)

    def _is_fixed(self, value: Any, spot: Spot) -> bool:
        """Returns whether it is enough to watch the value's identity, beside what this adds."""
        if (parts := lists.fixed_parts(value)) is None:
            return False
        for part in parts:
            kind = type(part)
            self._note_unwatched(part)
            if kind is types.FunctionType:
                self.note_listed(part)
                self.watch_defaults(part, spot)
            elif kind is str:
                self.facts.names.add(part)  # A library may call a method by this name.
                self.facts.formats |= "%" in part
                self.own_names |= {part} if spot.is_inert else set()
            elif kind is types.MethodType or issubclass(kind, _ops.Generator):
                self.draws = True
            elif part is dataclasses.replace:
                self.facts.names.add("replace")
            elif kind is np.ufunc:
                self.facts.names.add("out")
            elif isinstance(part, (enum.Enum, enum.EnumMeta)):
                self.watch_as_leaf(cls := part if isinstance(part, type) else kind, spot)
                for base in lists.enum_bases(cls):
                    self.watch_class(base)
                for member in cls.__members__.values():
                    self._note_unwatched(member)
                    own: Any = vars(member)
                    self._watch_contents(self.read(Step.CONSTANT, 0, own), own)
            elif kind in internals.RULE_ATTRIBUTES:
                for name in lists.RECORDS[kind].names:
                    self.watch_attribute(part, name, getattr(part, name))
            self.facts.formats |= any(part is each for each in lists.FORMATTERS)
        return True

    def _note_unwatched(self, value: Any) -> None:
        if not issubclass(type(value), (type, types.MethodType)):
            self.unwatched_names |= lists.other_attributes(value)
            if hasattr(value, "__dict__") and type(value).__weakrefoffset__:
                self.unwatched.append(weakref.ref(value))

    def note_listed(self, function: types.FunctionType) -> None:
        name = lists.full_name(function)
        self.facts.caches |= name.startswith(internals.CACHING)
        if name.startswith(internals.RANDOM_MODULES):
            self.watch_random_settings()

    def watch_random_settings(self) -> None:
        if self.is_first(internals.EAGER_SETTINGS):
            for setting in internals.EAGER_SETTINGS:
                self.watch_attribute(setting, "value", setting.value)

    def is_first(self, subject: Any) -> bool:
        """Returns whether this walk has not asked about the object before."""
        is_first = -id(subject) not in self._seen
        self._seen[-id(subject)] = subject, 0, kept(None)
        return is_first

    def _leaf(self, step: Step, operand: Any, spot: Spot) -> Node:
        self.check(step, spot.place, operand)
        self.labels.append(spot.label)
        return Node(len(self.labels) - 1)

    def _host_value(self, value: Any, spot: Spot) -> Node:
        kind, data = type(value), np.asarray(value)
        if data.dtype.hasobject or data.dtype.names or kind is np.void:
            raise spot.refuse("a NumPy array of objects or of records")
        may_pass = data.dtype.kind in ("biufc" if kind is np.ndarray else "f")
        if may_pass and not spot.is_shared and self._host.passes(spot.label, value, spot.is_given):
            self.on_host[len(self.labels)] = None if kind is float else data.dtype
            node = self._leaf(Step.LEAF_OF_TYPE, kind, spot)
            if kind is np.ndarray:
                self.check(Step.EQUAL, self.read(Step.ATTRIBUTE, spot.place, "dtype"), data.dtype)
            return node
        if kind is not np.ndarray and value != value:  # Python finds a NaN by its identity.
            self.check(Step.ALIAS, spot.place, self.read(Step.CONSTANT, 0, value))
        if kind is float:
            self.check(Step.SAME, spot.place, value)
            return kept(value)
        # Code can ask for the elements in the order in which they lie in memory.
        is_descending = list(data.strides) == sorted(map(abs, data.strides), reverse=True)
        if not (data.flags.forc or data.ndim < 2 or is_descending):
            raise spot.refuse("a NumPy array whose copy would have another order in memory")
        if data.nbytes > _MAX_BYTES_COMPARED:
            raise spot.refuse("a NumPy array of over 1 MiB that cannot be passed to JAX")
        self.check(Step.TYPE, spot.place, kind)
        place = spot.place if kind is np.ndarray else self.read(Step.CALL, spot.place, np.asarray)
        for name in ("dtype", "shape", "strides"):
            self.check(Step.EQUAL, self.read(Step.ATTRIBUTE, place, name), getattr(data, name))
        self.check(Step.SAME, self.read(Step.CALL, place, np.ndarray.tobytes), data.tobytes())
        if kind is not np.ndarray:
            return kept(value)
        if spot.is_shared:
            self.exposed.setdefault(kind, spot)
            self.buffers.append((value, value.copy()))
        self.unwatched_names |= {"base"}
        # A write to a copy would not reach the views of the original, so it must fail.
        (copy := (own := np.array(value)).view()).flags.writeable = False
        # In older releases of NumPy, `np.add.at` and its like write all the same.
        self.buffers.append((own, own.copy()))
        return kept(copy)

    def elements(self, sequence: Any, spot: Spot) -> list[Node]:
        items = list(tuple.__iter__(sequence) if isinstance(sequence, tuple) else sequence)
        self.check(Step.TYPE, spot.place, type(sequence))
        first = self.check(Step.ELEMENTS, spot.place, len(items), fills=len(items))
        return [self.visit(x, spot.to(first + i, f"[{i}]")) for i, x in enumerate(items)]

    def container(self, kind: Any, parts: list[Node], spot: Spot) -> Node:
        if kind is list and spot.is_shared:
            self.exposed.setdefault(kind, spot)
        new = list if kind is list else functools.partial(vars(tuple)["__new__"], kind)
        return Node(lambda *items: new(items), parts)

    def values(self, dictionary: dict[Any, Any], place: int) -> Iterable[tuple[Any, Any, int]]:
        """Watches a dictionary's keys, and gives each with its value and the place of that."""
        items = list(dictionary.items())
        first = self.check(Step.VALUES, place, tuple(key for key, _ in items), fills=len(items))
        return [(key, value, first + index) for index, (key, value) in enumerate(items)]

    def _dictionary(self, dictionary: dict[Any, Any], spot: Spot) -> Node:
        if spot.is_shared:
            self.exposed.setdefault(dict, spot)
        items = self.values(dictionary, spot.place)
        keys = [key for key, _, _ in items]
        if not all(self._is_fixed(key, spot) for key in keys):
            raise spot.refuse("a dictionary with a key that is no constant")
        parts = [self.visit(x, spot.to(place, f"[{key!r}]")) for key, x, place in items]
        return Node(lambda *values: dict(zip(keys, values, strict=True)), parts)

    def _record(self, value: Any, record: lists.Record, spot: Spot) -> Node:
        self.facts.caches |= record.caches
        self._note_unwatched(value)
        if record.make and type(value) is not jax.tree_util.Partial:
            self.watch_as_leaf(type(value), spot)
        if type(value) in internals.RULE_ATTRIBUTES:
            self.has_rules = True
            self.exposed.setdefault(type(value), spot)
        is_shared = record.make is None or (spot.is_in_tree and callable(value))
        # A copy of a partial would lack its attributes, by which `inspect` finds a signature.
        own = vars(value) if isinstance(value, functools.partial) else None
        is_shared |= bool(own)

        def look_inside(spot: Spot, node: Node) -> None:
            self.check(Step.TYPE, spot.place, type(value))
            places = [self.read(Step.ATTRIBUTE, spot.place, name) for name in record.names]
            found = [object.__getattribute__(value, name) for name in record.names]
            if own is not None:
                self._watch_contents(self.read(Step.ATTRIBUTE, spot.place, "__dict__"), own)
            if own and "__wrapped__" in own:
                inner = own["__wrapped__"]
                self.visit(inner, self.constant(inner, spot.label, spot.where))
            node.make = record.make or node.make
            # JAX may have a trace of a function among a partial's arguments.
            seen = spot._replace(is_unseen=False)
            spots = [spot if name in _CALLED_PARTS else seen for name in record.names]
            parts = zip(found, spots, places, strict=True)
            node.parts = [self.visit(x, at.to(place, "")) for x, at, place in parts]

        return self.with_identity(value, spot, is_shared, look_inside)

    def with_identity(
        self, value: Any, spot: Spot, is_shared: bool, look_inside: Callable[[Spot, Node], None]
    ) -> Node:
        """Visits an object once, however often it is reached. `look_inside` completes its node."""
        self.may_pin |= callable(value) and is_compared_by_value(value)
        if is_shared or spot.is_shared:
            if id(value) in self._seen:
                self.facts.shared |= {id(value)} if self._seen[id(value)][2].is_new else set()
            is_shared = True
        elif id(value) in self.facts.shared:
            is_shared = True
        if id(value) in self._seen:
            _, place, node = self._seen[id(value)]
            self.check(Step.ALIAS, spot.place, place)
            return node
        node = self._shared(value, spot) if is_shared else Node(0)
        self._seen[id(value)] = value, spot.place, node
        if type(value).__eq__ is object.__eq__:
            self.check(Step.DISTINCT, spot.place)
        look_inside(spot._replace(is_shared=is_shared), Node(0) if is_shared else node)
        return node

    def _shared(self, value: Any, spot: Spot) -> Node:
        """Holds the object weakly where it can, as that may have closed over a batch."""
        if original_of(value) is not value or not type(value).__weakrefoffset__:
            self.check(Step.SAME, spot.place, value)
            return kept(value)
        self.needs.append(reference := weakref.ref(value))
        self.check(Step.REFERENT, spot.place, reference)
        return Node(reference, is_new=False)
