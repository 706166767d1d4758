"""What gtrees assumes of Diffrax's code. tests/base/test_library_internals.py pins it."""

import itertools
import os
import sys

from .. import internals, owners
from ..types import Equation

TESTED_VERSIONS = ("0.7.2",)

_CALLERS = (("equinox", "_unvmap.py"), ("diffrax", "_solver", "runge_kutta.py"))


def only_saves_work(equation: Equation) -> bool:
    """Returns whether it is an `any` over a batch in which a member may ignore the others.

    A Runge-Kutta step can reuse the last stage of the step before. Under `vmap`, all members
    compute that stage again if any of them has to, which gives the others the value that they had.
    """
    if equation.primitive.name != "unvmap_any":
        return False
    if getattr(sys.modules.get("diffrax"), "__version__", None) not in TESTED_VERSIONS:
        return False
    lines = internals.lines_of(internals.origin_of(equation, None))
    files = list(itertools.islice((file for file, _ in lines if not owners.is_go_between(file)), 2))
    return len(files) == 2 and all(
        file.endswith(os.sep + os.path.join(*path))
        for file, path in zip(files, _CALLERS, strict=True)
    )
