"""Makes copies of a call's arguments from their form, which ops/python/call/form.h describes."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..._base import internals
from ..._base.libraries import flax
from ..._base.parameters import Parameters
from ..._base.types import Leaf
from ..._ops import Part

_MAX_CHANGES_NAMED = 3


class Holder(NamedTuple):
    """The attribute that holds a leaf, in the module or Variable with this index."""

    owner: int
    name: str


class Form:
    """All that a call's arguments are, except for their arrays. It is equal only to itself."""

    def __init__(self, parts: Sequence[tuple[Part, int]], values: Sequence[Any]) -> None:
        self.parts, self.values = parts, values
        self.refusal: str | None = None
        """Why calls of this form must take Flax's own path."""
        self.leaf_names: list[str] = []
        self.statics: dict[str, Any] = {}
        self.holders: list[Holder | None] = []

    def difference_from(self, old: "Form") -> str | None:
        """Names the static values that both forms have, and that differ."""
        pairs = {path: (old.statics.get(path, new), new) for path, new in self.statics.items()}
        shown = {path: [*map(reprlib.repr, x)] for path, x in pairs.items() if x[0] is not x[1]}
        changes = [f"{path} changed from {a} to {b}" for path, (a, b) in shown.items() if a != b]
        return "; ".join(changes[:_MAX_CHANGES_NAMED]) or None

    def __repr__(self) -> str:
        return f"{sum(part is Part.VARIABLE for part, _ in self.parts)} Variables"


class Copy:
    """New arguments of one form, around the given leaves."""

    def __init__(
        self, form: Form, parameters: Parameters, kept: Iterable[Leaf], donated: Iterable[Leaf]
    ) -> None:
        self._parts, self._values = iter(form.parts), iter(form.values)
        self._leaves = iter(kept), iter(donated)
        self._holder: Holder | None = None
        self._containers: list[tuple[Any, list[int], Any]] = []
        self._metadata: list[tuple[Any, list[int], Any]] = []
        self.objects: list[Any] = []
        """Its modules and Variables, in the order in which the extension lists the real ones."""
        self.donors: set[int] = set()
        """The indices of the objects that hold a donated array themselves."""
        self.holders: list[Holder | None] = []
        """Where each kept leaf is, or None if it is in no object."""
        self.leaf_names: tuple[list[str], list[str]] = [], []
        """The paths of the kept leaves, and of the donated."""
        self.statics: dict[str, Any] = {}
        """The static values by their paths."""
        self.args = tuple(self._build(parameters.name_at(i)) for i in range(next(self._parts)[1]))
        self.kwargs = self._items(next(self._parts)[1], "", "{}")

    def has_changed_container(self) -> bool:
        """Whether one of its lists or dictionaries has been changed in place."""
        return any(_contents(each) != ids for each, ids, _ in self._containers)

    def has_changed_metadata(self) -> bool:
        return any(_contents(each) != ids for each, ids, _ in self._metadata)

    def _build(self, path: str) -> Any:
        part, count = next(self._parts)
        match part:
            case Part.LEAF:
                self.leaf_names[count].append(path)
                if not count:
                    self.holders.append(self._holder)
                elif self._holder is not None:
                    self.donors.add(self._holder.owner)
                return next(self._leaves[count])
            case Part.STATIC:
                self.statics[path] = value = next(self._values)
                return value
            case Part.TUPLE:
                return tuple(self._children(count, path))
            case Part.LIST:
                return self._noted(self._children(count, path))
            case Part.DICT:
                return self._noted(self._items(count, path, "[{!r}]"))
            case Part.MAPPING:
                return next(self._values)(self._build(path))
            case Part.NODE:
                cls, data = next(self._values), next(self._values)
                children, rule = self._children(count, path), internals.pytree_rule(cls)
                return rule[1](data, children) if rule else cls(*children)
            case Part.RECORD:
                return next(self._values)(*(next(self._values) for _ in range(count)))
            case Part.SEEN:
                return self.objects[count]
            case Part.OBJECT | Part.VARIABLE:
                return self._object(part, count, path)

    def _object(self, part: Part, count: int, path: str) -> Any:
        """It is listed before its contents, which may refer back to it."""
        outer, index = self._holder, len(self.objects)
        self.objects.append(new := object.__new__(next(self._values)))
        if part is Part.OBJECT:
            for name in (next(self._values) for _ in range(count)):
                self._holder = Holder(index, name)
                vars(new)[name] = self._build(f"{path}.{name}")
        else:
            self._holder = Holder(index, flax.VALUE)
            metadata = self._build(path)
            self._metadata.append(self._containers.pop())  # Only the Variable holds it.
            flax.fill_variable(new, metadata, self._build(path))
        self._holder = outer
        return new

    def _children(self, count: int, path: str) -> list[Any]:
        return [self._build(f"{path}[{index}]") for index in range(count)]

    def _items(self, count: int, path: str, step: str) -> dict[Any, Any]:
        keys = (next(self._values) for _ in range(count))
        return {key: self._build(path + step.format(key)) for key in keys}

    def _noted(self, container: Any) -> Any:
        # The copy keeps the contents alive, so that their addresses are not used again.
        self._containers.append((container, _contents(container), container.copy()))
        return container


def _contents(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]
