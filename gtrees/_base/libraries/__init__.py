"""What gtrees knows of other libraries' pytree classes, so that a call need not run their rules.

Nothing here imports Flax or Equinox. A class of theirs can only turn up once the user has.
"""

from collections.abc import Sequence
from typing import Any

from ..._ops import LayoutKind
from ..filtered import Filtered
from . import dataclass, equinox, flax
from .descriptions import Constant as Constant
from .descriptions import Instance as Instance
from .descriptions import Layout


def layout_of(cls: type) -> Layout:
    """Says how to read an argument of a registered class."""
    if cls is Filtered:
        return Layout(LayoutKind.FILTERED, ["tree"])
    return equinox.layout_of(cls) or flax.layout_of(cls) or Layout(LayoutKind.RULE)


def recipe_for(cls: type, data: Any, children: Sequence[Any]) -> Instance | None:
    """Says what the class's rule builds of a node's data and the structures of its children."""
    for library in (equinox, flax, dataclass):
        if recipe := library.recipe_for(cls, data, children):
            return recipe
    return None


def jit_inside(wrapper: Any) -> Any:
    """The jitted function behind one of the libraries' own decorators, or None."""
    return equinox.jit_inside(wrapper) or flax.jit_inside(wrapper)


# optax needs no list of versions, as gtrees reads nothing private of it.
_OPTAX = ("_src", "losses", "projections", "schedules", "transforms", "tree_utils")


def pure_packages() -> dict[str, str]:
    """Returns the packages whose functions and classes are all pure, and call JAX's public ones."""
    tested = (library for library in (equinox, flax) if library.is_tested())
    layers = [name for library in tested for name in library.LAYER_MODULES]
    return dict.fromkeys([*layers, *(f"optax.{name}" for name in _OPTAX)], "")


def pure_names() -> dict[str, str]:
    """Returns other modules, each with those of its functions and classes that are pure."""
    tested = (library for library in (equinox, flax) if library.is_tested())
    return {module: names for library in tested for module, names in library.PURE_NAMES.items()}


def builds_without_init(cls: type) -> bool:
    return equinox.builds_without_init(cls) or flax.builds_without_init(cls)
