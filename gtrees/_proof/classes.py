"""Follows classes to their methods, and instances to their attributes."""

import abc
import dataclasses
import functools
import inspect
import operator
import pathlib
import sys
import types
from typing import Any

import jax

from .._base import internals, libraries
from .._base.libraries import equinox, flax
from .._base.owners import Owner, owner_of_file
from .._ops import WatchStep as Step
from . import lists
from .copies import MISSING, Node, attributes_of, kept, slot_value, slots_of, unread
from .host import HostValues
from .walk import Facts, Spot, Walk

_PYTHON_CLASS = 1 << 9
_CONSTRUCTORS = ("__init__", "__post_init__", "__check_init__")
_FORMATTERS = ("__format__", "__repr__", "__str__")
# No listed code calls these.
_UNUSED = frozenset(
    """
    __annotate__ __annotate_func__ __copy__ __deepcopy__ __enter__ __exit__
    __getstate__ __init_subclass__ __reduce__ __reduce_ex__ __setstate__
    """.split()  # noqa: SIM905
)
# With one of these, an instance is more than its attributes.
_UNSAFE = frozenset(
    """
    __del__ __delattr__ __get__ __getattr__ __getattribute__ __new__ __set__ __setattr__
    """.split()  # noqa: SIM905
)
_RULE_METHODS = ("tree_flatten", "tree_flatten_with_keys", "tree_unflatten")
_PLAIN_DESCRIPTORS = ("member_descriptor", "getset_descriptor", "_tuplegetter", "_abc_data")


class WithClasses(Walk):
    """Adds classes and their instances to the kinds of value."""

    def __init__(self, roots: int, facts: Facts, host: HostValues) -> None:
        super().__init__(roots, facts, host)
        self.is_constructing = False
        self.bases: set[type] = set()

    def follow(self, function: Any, spot: Spot) -> None:
        raise NotImplementedError

    def visit_other(self, value: Any, spot: Spot) -> Node:
        cls = type(value)
        if issubclass(cls, type):
            self.check(Step.SAME, spot.place, value)
            if isinstance(value, abc.ABCMeta):  # `register` can give it other subclasses.
                token = self.read(Step.CONSTANT, 0, abc.get_cache_token)
                self.check(
                    Step.SAME, self.read(Step.CALL, token, operator.call), abc.get_cache_token()
                )
            self.has_rules |= value in internals.RULE_ATTRIBUTES
            if value not in internals.RULE_ATTRIBUTES:
                self._class(value, spot, is_called=not spot.is_inert)
            return kept(value)
        if callable(value) and not cls.__flags__ & _PYTHON_CLASS:
            raise spot.refuse("which is not known to be pure")
        self._class(cls, spot, is_called=False)
        if issubclass(cls, tuple):
            if attributes_of(value) is not None:
                own = self.read(Step.ATTRIBUTE, spot.place, "__dict__")
                self.check(Step.CONTENTS, own, ())
            return self.container(cls, self.elements(value, spot), spot)
        is_tree, is_listed = internals.is_registered_node(cls), _is_listed(cls)
        is_shared = not (is_tree or is_listed) and (spot.is_in_tree or self.facts.caches)
        look_inside = functools.partial(self._instance, value, is_tree)
        return self.with_identity(value, spot, is_shared, look_inside)

    # ---- Instances

    def _instance(self, value: Any, is_tree: bool, spot: Spot, node: Node) -> None:
        cls = type(value)
        self.check(Step.TYPE, spot.place, cls)
        if spot.is_shared and hasattr(cls, "__setitem__"):
            self.exposed.setdefault(dict, spot)
        is_inert = spot.is_inert or cls.__module__ == flax.GRAPH_MODULE
        is_data = is_tree and cls.__module__ != equinox.WRAPPER_MODULE
        spot = spot._replace(is_in_tree=spot.is_in_tree or is_data, is_inert=is_inert)
        attributes = self.attributes(value, spot, is_tree or any(map(_is_listed, cls.__mro__)))
        node.make = functools.partial((cls if cls in lists.NAMESPACES else object).__new__, cls)
        node.fill = functools.partial(_fill, list(attributes))
        node.parts = list(attributes.values())

    def attributes(self, value: Any, spot: Spot, is_whole: bool) -> dict[str, Node]:
        """Visits the attributes that some code names, or all if a library uses the object."""
        cls, found, nodes = type(value), [], {}
        if (own := attributes_of(value)) is not None:
            found += self.values(own, self.read(Step.ATTRIBUTE, spot.place, "__dict__"))
        for name, descriptor in slots_of(cls).items():
            place = self.read(Step.ATTRIBUTE, spot.place, name)
            found.append((name, slot_value(descriptor, value), place))
        # The methods that Python writes for a dataclass read its fields without naming them.
        is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        is_compared = is_frozen or (spot.is_shared and dataclasses.is_dataclass(cls))
        is_compared |= spot.is_shared and cls in lists.NAMESPACES
        bookkeeping = flax.bookkeeping(cls)
        for name, attribute, place in found:
            self.own_names.add(name)
            at = spot.to(place, f".{name}", is_given=False, is_unseen=False)
            # A copy has a trap for an attribute that is not named, but an original has none.
            is_named = is_whole or name in self.facts.names
            is_named |= spot.is_shared and name in self.facts.of_libraries
            if name in bookkeeping:
                nodes[name] = Node(bookkeeping[name], is_new=False)
            elif (
                is_named
                or attribute is MISSING
                or (is_compared and _may_compare_otherwise(attribute))
            ):
                nodes[name] = self.visit(attribute, at)
            elif is_compared:
                self.check(Step.SAME, place, attribute)
                nodes[name] = kept(attribute)
            elif cls is not types.FunctionType:
                nodes[name] = unread()
        return nodes

    def fields(self, value: Any, names: list[str], spot: Spot) -> Node:
        """Gives a namespace with only these attributes in place of the object."""
        self.own_names |= set(names)
        self.check(Step.TYPE, spot.place, type(value))
        places = [self.read(Step.ATTRIBUTE, spot.place, name) for name in names]
        parts = [
            self.visit(
                vars(value)[name], spot.to(place, f".{name}", is_given=False, is_unseen=False)
            )
            for name, place in zip(names, places, strict=True)
        ]
        return Node(lambda *x: types.SimpleNamespace(**dict(zip(names, x, strict=True))), parts)

    # ---- Classes

    def _class(self, cls: Any, spot: Spot, is_called: bool) -> None:
        if is_called or self._is_rebuilt_by_calling(cls):
            self.facts.called.add(cls)
        if not self.is_first(cls) or cls in lists.NAMESPACES:
            return
        if not _is_inert(type(cls)) and not _is_listed(type(cls)):
            raise spot.refuse(f"whose class {cls.__name__} has a metaclass")
        bases = [each for each in cls.__mro__ if not _is_inert(each)]
        if cls is tuple or not bases or any(not x.__flags__ & _PYTHON_CLASS for x in bases):
            raise spot.refuse(f"whose type {cls.__name__} is not known to be safe")
        if not _is_listed(cls):
            self.watch_attribute(cls, "__mro__", cls.__mro__)
        hooks = {name for each in bases if _is_listed(each) for name in vars(each)}
        for base in bases:
            members = self.watch_class(base)
            for surrounding in flax.surroundings(base) if base not in self.bases else ():
                self.watch_attribute(*surrounding)
            self.bases.add(base)
            visit = self._listed_member if _is_listed(base) else self._member
            for name, member in members:
                if self._may_use(cls, base, name, member, hooks):
                    visit(base, name, member, spot)
                elif not _is_listed(base) and not _is_library_code(member):
                    self.codes.skip(member)
        if cls in self.facts.called:
            for each in getattr(cls, "__dataclass_fields__", {}).values():
                if (converter := each.metadata.get(equinox.CONVERTER)) is not None:
                    self._in_class(converter, f"{cls.__name__}.{each.name}", spot)
        if not internals.is_node(cls):
            place = self.read(Step.CALL, self.read(Step.CONSTANT, 0, cls), internals.is_node)
            self.check(Step.SAME, place, False)
        if not hooks:
            self._pytree_rule(cls, spot)

    def _is_rebuilt_by_calling(self, cls: type) -> bool:
        """Returns whether JAX, a library or `dataclasses.replace` may call the class."""
        if dataclasses.is_dataclass(cls) and "replace" in self.facts.names:
            return True
        is_known = internals.is_registered_node(cls) or any(map(_is_listed, cls.__mro__))
        return is_known and not libraries.builds_without_init(cls)

    def _may_use(self, cls: type, base: type, name: str, member: Any, hooks: set[str]) -> bool:
        if name in _CONSTRUCTORS:
            return cls in self.facts.called
        if name.startswith("__") and name.endswith("__"):
            is_needed = self.facts.formats or name not in _FORMATTERS
            return name not in _UNUSED and is_needed and _is_code(member)
        self.own_names |= set() if _is_listed(base) else {name}
        is_by_name = bool(hooks) and flax.METHOD_KEYWORD in self.facts.names and _is_code(member)
        is_data = name in self.facts.of_libraries and not _is_listed(base)
        is_data &= not hasattr(type(member), "__get__")
        if is_used := name in self.facts.names or name in hooks or is_by_name or is_data:
            self.facts.called |= (
                {cls} if type(member) is classmethod and not _is_listed(base) else set()
            )
        return is_used

    def _member(self, base: Any, name: str, member: Any, spot: Spot) -> None:
        label = f"{base.__name__}.{name}"
        if type(member).__name__ in _PLAIN_DESCRIPTORS:
            return
        function = getattr(member, "__func__", member)
        if _is_generated(function):
            self._defaults(base, function, label, spot)
        elif name in _UNSAFE:
            raise spot.refuse(f"whose type {base.__name__} is not known to be safe, for its {name}")
        elif lists.is_listed(function) and name.startswith("__") and name != "__call__":
            # A library has wrapped a special method, with its own records in the closure.
            for inner in lists.closure_of(function).values():
                if type(inner) is types.FunctionType:
                    self._member(base, name, inner, spot)
        else:
            # Flax calls `setup` on a new module, and lets nothing else assign to one.
            is_setup = name == "setup" and any(
                "setup" in vars(x) for x in base.__mro__ if _is_listed(x)
            )
            self._in_class(member, label, spot, name in _CONSTRUCTORS or is_setup)

    def _in_class(self, member: Any, label: str, spot: Spot, constructs: bool = False) -> None:
        outer, self.is_constructing = self.is_constructing, constructs
        self.visit(member, self.constant(member, label, spot.where))
        self.is_constructing = outer

    def _defaults(self, base: Any, function: Any, label: str, spot: Spot) -> None:
        """Visits what a constructor that Python has written may put into a new object."""
        if not label.endswith((".__init__", ".__new__")):
            return
        fields = getattr(base, "__dataclass_fields__", {}).values()
        made = [each.default_factory for each in fields]
        made += [each.default for each in fields if each.name not in ("parent", "name")]
        self.own_names |= {each.name for each in fields}
        for each in made:
            if each is not dataclasses.MISSING:
                self._in_class(each, label, spot)
        if fields:
            self.watch_attribute(function, "__defaults__", function.__defaults__)
        else:
            at = self.constant(function, label, spot.where)
            self.visit(
                function.__defaults__,
                at.to(self.read(Step.ATTRIBUTE, at.place, "__defaults__"), ""),
            )

    def _listed_member(self, base: Any, name: str, member: Any, spot: Spot) -> None:
        """Looks only for what somebody else has put into a library's class."""
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        while type(function) is types.FunctionType and not _is_generated(function):
            if owner_of_file(function.__code__.co_filename) is Owner.USER:
                self._in_class(function, f"{base.__name__}.{name}", spot)
                return
            self.follow(function, spot)
            function = vars(function).get("__wrapped__")

    def _pytree_rule(self, cls: type, spot: Spot) -> None:
        if internals.dataclass_fields(cls) is None:
            for function in internals.pytree_rule(cls) or ():
                if type(function) is operator.methodcaller:
                    self.facts.names.update(_RULE_METHODS)
                else:
                    self._in_class(function, f"the pytree rule of {cls.__name__}", spot)


def _is_listed(cls: type) -> bool:
    return lists.has_entry(str(cls.__module__), cls.__qualname__.partition(".")[0])


def _is_inert(cls: type) -> bool:
    # A class that `type` makes of an abstract one gives `abc` as its module too.
    home = sys.modules[cls.__module__] if cls.__module__ in lists.INERT_MODULES else None
    return cls in (object, tuple, type) or getattr(home, cls.__name__, None) is cls


def _may_compare_otherwise(value: Any) -> bool:
    """Returns whether what the object equals may change, although it stays the same object."""
    is_fixed = isinstance(value, (pathlib.PurePath, jax.Array)) or lists.is_constant(value)
    return type(value).__eq__ is not object.__eq__ and not is_fixed


def _is_library_code(member: Any) -> bool:
    """Returns whether Python or a listed library has written or wrapped a method for a class."""
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    return _is_generated(function) or lists.is_listed(function)


def _is_code(member: Any) -> bool:
    return callable(member) or hasattr(type(member), "__get__")


def _is_generated(function: Any) -> bool:
    """Returns whether Python has written the function, for a dataclass or a named tuple."""
    if type(function) is not types.FunctionType:
        return False
    own, home = function.__code__, str(function.__globals__.get("__name__"))
    if own.co_filename == "<string>":
        return own.co_qualname.startswith("__create_fn__.") or home.startswith("namedtuple_")
    if home in ("collections", "dataclasses"):
        return home == "dataclasses" or own.co_qualname.startswith("namedtuple.")
    return home == "reprlib" and _is_generated(inspect.unwrap(function))


def _fill(names: list[str], instance: Any, *values: Any) -> None:
    slots, own = slots_of(type(instance)), attributes_of(instance)
    for name, value in zip(names, values, strict=True):
        if value is not MISSING and name in slots:
            slots[name].__set__(instance, value)
        elif value is not MISSING and own is not None:
            own[name] = value
