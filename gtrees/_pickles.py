"""Keeps the names alive that pickles from version 0.1 hold.

Their modules have since moved, so each old name is registered here. Newer pickles of jitted
functions name only what is public.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

from ._api import explain, grad, history, reset, shapes
from ._api.function import jit
from ._api.grad.transformed import PUBLIC
from ._base import array, config, stats
from ._base.stand_ins import original_of
from ._base.types import Args, Kwargs
from .memory import Pool


class _Jitted:
    """Calling it makes the function, and `Jitted.bind` made a binding."""

    def __new__(cls, fun: Callable[..., Any], options: Kwargs, pool: Pool | None = None) -> Any:
        return jit(fun, pool=pool, **options)

    @staticmethod
    def bind(function: Any, *args: Any) -> Any:
        return function.bind(*args)


class _Transformed(_Jitted):
    """The same for a gradient."""

    def __new__(cls, transform: Any, fun: Any, settings: Args, options: Kwargs, _: Any) -> Any:
        return PUBLIC[original_of(transform)](fun, *settings, **options)


for _module in (array, config, explain, grad, history, reset, shapes, stats):
    sys.modules[f"gtrees._{_module.__name__.rpartition('.')[2]}"] = _module

for _name, _members in {
    "gtrees._jit": {"Jitted": _Jitted, "jit": jit},
    "gtrees._grad.cache": {"_remember": None},
    "gtrees._grad.function": {"Transformed": _Transformed},
}.items():
    vars(sys.modules.setdefault(_name, types.ModuleType(_name))).update(_members)
