"""`gtrees.install` and `gtrees.uninstall`, also as an extension of IPython."""

import importlib.abc
import importlib.machinery
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from .routes import ROUTES

_lock = threading.RLock()
# Each is an owner, a name, the value that it had and the value that it was given.
_replaced: list[tuple[Any, str, Any, Any]] = []


def install() -> None:
    """Routes `jax.jit` and JAX's eager operations through gtrees. Only their speed changes.

    A name that was taken from JAX earlier, as by `from jax import jit`, stays JAX's.

    >>> gtrees.install()
    >>> y = jax.jit(lambda x: x + 1)(jnp.zeros(2))
    >>> gtrees.uninstall()
    >>> type(y).__module__, y.tolist()
    ('gtrees', [1.0, 1.0])
    """
    with _lock:
        if _finder in sys.meta_path:
            return
        sys.meta_path.insert(0, _finder)
        for name in ROUTES:
            if name in sys.modules:
                _route(sys.modules[name])


def uninstall() -> None:
    """Gives JAX its own functions back. Those that were jitted meanwhile go on working.

    >>> jit = jax.jit
    >>> gtrees.install()
    >>> gtrees.uninstall()
    >>> jax.jit is jit
    True
    """
    with _lock:
        if _finder in sys.meta_path:
            sys.meta_path.remove(_finder)
        while _replaced:
            owner, name, old, new = _replaced.pop()
            # Whoever has replaced it again since will put ours back, and that still works.
            if vars(owner).get(name) is new:
                setattr(owner, name, old)


def load_ipython_extension(shell: Any) -> None:
    """Serves `%load_ext gtrees`."""
    install()


def unload_ipython_extension(shell: Any) -> None:
    """Serves `%unload_ext gtrees`."""
    uninstall()


def _route(module: ModuleType) -> None:
    with _lock:
        for owner, name, new in ROUTES[module.__name__](module):
            _replaced.append((owner, name, vars(owner)[name], new))
            setattr(owner, name, new)


class _Finder(importlib.abc.MetaPathFinder):
    """Routes a library that is imported after `install`, as soon as its import has finished."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in ROUTES:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(fullname, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader(importlib.abc.Loader):
    """Takes the place of a module's own loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _finder in sys.meta_path:
            _route(module)


_finder = _Finder()
