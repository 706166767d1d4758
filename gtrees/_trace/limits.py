"""One function's limits, and the warning that each gives once."""

import warnings
import weakref
from collections.abc import Hashable

from .._base.config import config, refuse_if_strict
from .requests import Line
from .tree import Tree


class GaveUp(Exception):
    """Ends a tentative call, which has had no effect, where another would go on eagerly."""


class Limits:
    """Keeps count of one function's branch trees, and of the limits that they have reached."""

    def __init__(self, name: str, is_tentative: bool) -> None:
        self.is_tentative = is_tentative
        self.trees: weakref.WeakSet[Tree] = weakref.WeakSet()
        self.reached: dict[Hashable, str] = {}
        self._name = name

    def room(self) -> int:
        """How many more subgraphs the function may have."""
        return config.max_subgraphs - sum(each.size for each in list(self.trees))

    def check_strict(self, reason: str | None) -> None:
        if reason is not None:
            refuse_if_strict(self._name, reason)

    def report_values(self, line: Line | None) -> None:
        self._report(
            ("values", line and line[:2]),
            line,
            f"{line} has read {config.max_guard_values} different values",
            "Keep the value an array and read only a comparison, return it, or raise "
            "gtrees.config.max_guard_values. For a mask, use jnp.where or integer indices.",
        )

    def report_subgraphs(self, line: Line | None) -> None:
        self._report(
            "subgraphs",
            line,
            f"it has {config.max_subgraphs} subgraphs, and needs more after {line or 'its start'}",
            "Use jnp.where for conditions inside loops, move the outer loop out of the function, "
            "or raise gtrees.config.max_subgraphs.",
        )

    def report_executables(self, line: Line | None) -> None:
        self._report(
            "executables",
            line,
            f"it has {config.max_executables} executables, and needs more",
            "Raise gtrees.config.max_executables.",
        )

    def report_loop(self, line: Line | None) -> None:
        self._report(
            ("loop", line and line[:2]),
            line,
            f"the code around {line} has compiled {config.max_loop_executables} different ways",
            "Keep shapes and operations the same from one trip to the next, or raise "
            "gtrees.config.max_loop_executables.",
        )

    def _report(self, key: Hashable, line: Line | None, problem: str, remedy: str) -> None:
        if self.is_tentative:
            raise GaveUp(problem)
        self.check_strict(problem)
        if key not in self.reached:
            self.reached[key] = problem
            message = f"gtrees.jit({self._name}): {problem}, so new paths run eagerly. {remedy}"
            file, number, _ = line or Line(__file__, 1)
            warnings.warn_explicit(message, UserWarning, file, number)
