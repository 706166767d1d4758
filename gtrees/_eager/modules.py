"""How the wrappers from `nnx.jit` and `eqx.filter_jit` are called while gtrees is installed.

They stay the libraries' own objects, with all their methods, and only `__call__` is replaced. It
hands a call to a *shortcut*, which runs no Python for each module. Under a transformation, and in a
wrapper that was made before `install`, it is the library's own.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._api.modules.filtering import FilterShortcut
from .._api.modules.objects import ObjectShortcut
from .._api.modules.wrapper import shortcuts_round
from .._base import internals
from .._base.libraries import equinox, flax


def flax_call(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def call(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = flax.whole_jit_inside(wrapper)
        if internals.is_tracing() or (shortcuts := shortcuts_round(inner)) is None:
            return own(wrapper, *args, **kwargs)
        if not shortcuts:
            shortcuts[None] = ObjectShortcut(own, wrapper, inner._planner.options)
        return shortcuts[None](args, kwargs)

    return call


def equinox_call(own: Callable[..., Any], error_type: type[Exception]) -> Callable[..., Any]:
    @functools.wraps(own)
    def call(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner, parts, donate = equinox.contents_of(wrapper)
        shortcuts = None if internals.is_tracing() else shortcuts_round(inner)
        # Other options, such as the compiler's, hold only for the outermost `jax.jit`.
        if shortcuts is None or inner._planner.options != equinox.JIT_OPTIONS:
            return own(wrapper, *args, **kwargs)
        if (shortcut := shortcuts.get(donate)) is None:
            shortcut = shortcuts[donate] = FilterShortcut(own, inner, donate, error_type)
        if not shortcut.takes(args):
            return own(wrapper, *args, **kwargs)
        return shortcut(parts, args, kwargs)

    return call
