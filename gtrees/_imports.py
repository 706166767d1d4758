"""Calls back when a module has been imported. It needs no JAX, so `python -m gtrees` can use it.

wrapt has such hooks too, but importing it loads 175 modules, and its hooks cannot be cancelled.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]

_actions: dict[str, list[Action]] = {}
# These modules are in `sys.modules`, but their code has not finished.
_running: set[str] = set()
_surroundings: list[Callable[[str], AbstractContextManager[object]]] = []
_bootstrap: Any = vars(importlib)["_bootstrap"]


def watch(name: str) -> None:
    """Makes an action that is added in the middle of this module's import wait for its end."""
    _actions.setdefault(name, [])
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def after(name: str, action: Action) -> None:
    """Calls the action at the end of each import of the module, and now if that has been."""
    watch(name)
    _actions[name].append(action)
    if (module := sys.modules.get(name)) is not None and name not in _running:
        action(module)


def cancel(action: Action) -> None:
    for name, actions in _actions.items():
        _actions[name] = [each for each in actions if each is not action]
    if not any(_actions.values()) and _finder in sys.meta_path:
        sys.meta_path.remove(_finder)


def surround(context_for: Callable[[str], AbstractContextManager[object]]) -> None:
    """Has each later import find and run its module inside the context for the module's name.

    Python holds a module's lock for just that time. A wrapper of `__import__` would instead show in
    tracebacks, and be blamed for warnings.
    """
    _surroundings.append(context_for)
    _bootstrap._ModuleLockManager = _SurroundedLock


class _SurroundedLock(_bootstrap._ModuleLockManager):
    """It must import nothing, as `contextlib.ExitStack` does in Python 3.15."""

    def __enter__(self) -> None:
        super().__enter__()
        self._contexts = [context_for(self._name) for context_for in _surroundings]
        for context in self._contexts:
            context.__enter__()

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)


class _Finder:
    """Lets Python's other finders find a watched module, and wraps its loader."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    """Takes the place of a module's own loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        _running.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _running.discard(name)
        for action in tuple(_actions[name]):
            action(module)


_finder = _Finder()
