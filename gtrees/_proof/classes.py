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

from .._base import internals, libraries
from .._base.libraries import equinox, flax
from .._ops import WatchStep as Step
from . import lists
from .copies import MISSING, Node, attributes_of, kept, slot_value, slots_of, unread
from .foreign import is_foreign, is_foreign_code, is_generated
from .host import HostValues
from .walk import Facts, Spot, Walk

_PYTHON_CLASS = 1 << 9
_CONSTRUCTORS = ("__init__", "__post_init__", "__check_init__")
_FORMATTERS = ("__format__", "__repr__", "__str__")
# No listed code calls these.
_UNUSED = frozenset(
    """
    __annotate__ __annotate_func__ __copy__ __deepcopy__ __enter__ __exit__
    __getstate__ __init_subclass__ __reduce__ __reduce_ex__ __replace__ __setstate__
    """.split()  # noqa: SIM905
)
# With one of these, an instance is more than its attributes.
_UNSAFE = frozenset(
    """
    __del__ __delattr__ __get__ __getattr__ __getattribute__ __new__ __set__ __setattr__
    """.split()  # noqa: SIM905
)
_RULE_METHODS = ("tree_flatten", "tree_flatten_with_keys", "tree_unflatten")
# `np.size` and its like would return a trap as it is, and callers of `inspect` catch its error.
_PAST_A_TRAP = ("__wrapped__", "ndim", "shape", "size")
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath)
_is_listed = lists.is_listed_class


class WithClasses(Walk):
    """Adds classes and their instances to the kinds of value."""

    def __init__(self, roots: int, facts: Facts, host: HostValues) -> None:
        super().__init__(roots, facts, host)
        self.bases: set[type] = set()
        self.makers: list[Any] = []
        """The methods' functions and the classes of which a run can make equal callables."""

    def follow(self, function: Any, spot: Spot) -> None:
        raise NotImplementedError

    def visit_other(self, value: Any, spot: Spot) -> Node:
        cls = type(value)
        if issubclass(cls, type):
            self.check(Step.SAME, spot.place, value)
            if isinstance(value, abc.ABCMeta):  # `register` can give it other subclasses.
                self.watch_result(operator.call, abc.get_cache_token, abc.get_cache_token())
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
            is_named = is_whole or name in self.facts.names or name in _PAST_A_TRAP
            is_named |= spot.is_shared and name in self.facts.of_libraries
            is_path = type(attribute) in _PATHS
            is_signature = name == "__signature__" and type(attribute) is inspect.Signature
            if name in bookkeeping:
                nodes[name] = Node(bookkeeping[name], is_new=False)
            elif is_signature or (is_path and is_compared and not is_named):
                self.check(Step.SAME, place, attribute)
                nodes[name] = kept(attribute)
            elif is_named or is_compared or attribute is MISSING:
                nodes[name] = self.visit(attribute, at)
            else:
                nodes[name] = unread()
        return nodes

    def fields(self, value: Any, names: list[str], spot: Spot) -> Node:
        """Gives a namespace with only these attributes in place of the object."""
        self.own_names |= set(names)
        self.watch_attribute(type(value), "__getattribute__", object.__getattribute__)
        self.check(Step.TYPE, spot.place, type(value))
        self.watch_absence(type(value), names)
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
        if is_called or self.facts.reads_all or self._is_rebuilt_by_calling(cls):
            self.facts.called.add(cls)
        if not self.is_first(cls):
            return
        if cls in lists.NAMESPACES or not internals.is_node(cls):
            self.watch_as_leaf(cls, spot)
        elif not internals.is_registered_node(cls):  # A named tuple can still be given a rule.
            empty = tuple.__new__(cls)
            self.watch_result(internals.flatten_tree, empty, internals.flatten_tree(empty))
        if cls in lists.NAMESPACES:
            if cls.__flags__ & _PYTHON_CLASS and is_foreign(tuple(self.watch_class(cls))):
                raise spot.refuse(f"whose type {cls.__name__} has been changed")
            return
        if not _is_inert(type(cls)) and not _is_listed(type(cls)):
            raise spot.refuse(f"whose class {cls.__name__} has a metaclass")
        bases = [each for each in cls.__mro__ if not _is_inert(each)]
        if cls is tuple or not bases or any(not x.__flags__ & _PYTHON_CLASS for x in bases):
            raise spot.refuse(f"whose type {cls.__name__} is not known to be safe")
        if not _is_listed(cls):
            self.watch_attribute(cls, "__mro__", cls.__mro__)
        # JAX and the methods that Python writes read a field even if only the class has it.
        fields = getattr(cls, "__dataclass_fields__", ())
        self.facts.names.update(x for x in fields if type(getattr(cls, x, None)) in (dict, list))
        self.facts.names.update(x for x in internals.dataclass_fields(cls) or () if hasattr(cls, x))
        hooks = {name for each in bases if _is_listed(each) for name in vars(each)}
        if hooks:  # A library's class may make or split keys.
            self.watch_random_settings()
        if hooks and not _is_listed(cls):  # linen names a submodule's variables after its class.
            self.watch_attribute(cls, "__name__", cls.__name__)
        for base in bases:
            members = self.watch_class(base)
            for surrounding in flax.surroundings(base) if base not in self.bases else ():
                self.watch_attribute(*surrounding)
            self.bases.add(base)
            visit = self._listed_member if _is_listed(base) else self._member
            for name, member in members:
                if self._may_use(cls, base, name, member, hooks):
                    visit(base, name, member, spot)
                elif not _is_listed(base):
                    self.facts.codes.skipped.update(_stops_in(name, member))
        if cls in self.facts.called:
            for each in getattr(cls, "__dataclass_fields__", {}).values():
                self.own_names.add(each.name)
                if (converter := each.metadata.get(equinox.CONVERTER)) is not None:
                    self._in_class(converter, f"{cls.__name__}.{each.name}", spot)
        if not hooks:
            self._pytree_rule(cls, spot)
        if cls.__eq__ is not object.__eq__ and any("__call__" in vars(each) for each in bases):
            self.makers += [] if internals.is_node(cls) else [cls]

    def _is_rebuilt_by_calling(self, cls: type) -> bool:
        """Returns whether JAX, a library or `dataclasses.replace` may call the class."""
        if dataclasses.is_dataclass(cls) and "replace" in self.facts.names:
            return True
        is_known = internals.is_registered_node(cls) or any(map(_is_listed, cls.__mro__))
        return is_known and not libraries.builds_without_init(cls)

    def _may_use(self, cls: type, base: type, name: str, member: Any, hooks: set[str]) -> bool:
        """A member that no code names stays unread only if a run would be stopped in it."""
        stops = _stops_in(name, member)
        is_unstopped = self.facts.reads_all or not stops or stops.keys() & self.facts.codes.read
        is_needed = bool(is_unstopped) and lists.is_code(member) and not isinstance(member, type)
        self.own_names |= set() if _is_listed(base) else {name}
        if name in _CONSTRUCTORS:
            return cls in self.facts.called or (is_needed and bool(stops))
        if name.startswith("__") and name.endswith("__"):
            is_needed |= self.facts.formats or name not in _FORMATTERS
            return name not in _UNUSED and is_needed and lists.is_code(member)
        is_needed |= name in self.facts.names or name in self.facts.of_libraries or name in hooks
        if is_needed and type(member) is classmethod and not _is_listed(base):
            self.facts.called.add(cls)
        return is_needed

    def _member(self, base: Any, name: str, member: Any, spot: Spot) -> None:
        if type(member) in lists.DESCRIPTORS:
            return
        function = member.__func__ if type(member) in (classmethod, staticmethod) else member
        # Flax calls `setup` on a new module, and lets nothing else assign to one.
        is_setup = name == "setup" and any(name in vars(x) for x in base.__mro__ if _is_listed(x))
        if is_generated(function) and function.__name__ == name:
            self.facts.codes.add(function.__code__)
            self.watch_defaults(function, spot, is_own=name in ("__init__", "__new__"))
        elif name in _UNSAFE:
            raise spot.refuse(f"whose type {base.__name__} is not known to be safe, for its {name}")
        elif (is_setup or name.startswith("__")) and _is_linens_wrapper(member):
            for inner in lists.closure_of(member).values():
                self._member(base, name, inner, spot)
        else:
            constructs = (name in _CONSTRUCTORS or is_setup) and type(member) is types.FunctionType
            self._in_class(member, f"{base.__name__}.{name}", spot, constructs)
            self.makers += [function] if callable(function) and not constructs else []

    def _in_class(self, member: Any, label: str, spot: Spot, constructs: bool = False) -> None:
        self.visit(member, self.constant(member, label, spot.where)._replace(constructs=constructs))

    def _listed_member(self, base: Any, name: str, member: Any, spot: Spot) -> None:
        """Looks only for what somebody else has put into a library's class."""
        is_named = name in self.facts.names
        if is_foreign(member) or (is_named and not lists.is_code(member)):
            self._member(base, name, member, spot)
            return
        for function in functions_in(member):
            self.follow(function, spot)
            if is_named or name == "__call__":  # IPython's autoreload gives a method new code.
                self.watch_attribute(function, "__code__", function.__code__)
            if is_named or has_layers(base.__module__):
                self.watch_defaults(function, spot)

    def _pytree_rule(self, cls: type, spot: Spot) -> None:
        if internals.dataclass_fields(cls) is None:
            for function in internals.pytree_rule(cls) or ():
                if type(function) is operator.methodcaller:
                    self.facts.names.update(_RULE_METHODS)
                else:
                    self._in_class(function, f"the pytree rule of {cls.__name__}", spot)


def has_layers(module: str) -> bool:
    return module.startswith((*libraries.pure_packages(), *flax.LIKE_LAYERS))


def _is_inert(cls: type) -> bool:
    # A class that `type` makes of an abstract one gives `abc` as its module too.
    home = sys.modules[cls.__module__] if cls.__module__ in lists.INERT_MODULES else None
    return cls in (object, tuple, type) or getattr(home, cls.__name__, None) is cls


def _is_linens_wrapper(member: Any) -> bool:
    """Such a function only calls the method in its closure, with the same arguments."""
    return lists.is_listed(member) and lists.full_name(member).startswith("flax.linen.")


def functions_in(member: Any) -> list[Any]:
    """Returns a method's or a property's function, and those that this has wrapped."""
    record, found = lists.RECORDS.get(type(member)), []
    function = getattr(member, record.names[0]) if record else member
    function = member.func if type(member) is functools.cached_property else function
    while hasattr(type(function), "__get__") and function not in found:
        found.append(function)
        function = getattr(function, "__wrapped__", None)
    return [each for each in found if type(each) is types.FunctionType]


def _stops_in(name: str, member: Any) -> dict[int, types.CodeType]:
    """Returns the code in a member at which a run would end, before that has had an effect."""
    found = [x for x in functions_in(member) if is_foreign_code(x.__code__, x.__globals__)]
    found += filter(is_generated, functions_in(member) if name == "__init__" else [])
    return {id(each.__code__): each.__code__ for each in found}


def _fill(names: list[str], instance: Any, *values: Any) -> None:
    slots, own = slots_of(type(instance)), attributes_of(instance)
    for name, value in zip(names, values, strict=True):
        if value is not MISSING and name in slots:
            slots[name].__set__(instance, value)
        elif value is not MISSING and own is not None:
            own[name] = value
