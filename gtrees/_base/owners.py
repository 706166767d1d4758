"""Gives the one answer to whose code a file holds, and finds the user's line behind an equation."""

import enum
import functools
import os
import site
import sys
import sysconfig

import jax
import numpy as np

from . import internals
from .types import Origin


class Owner(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    NUMPY = enum.auto()
    JAX = enum.auto()
    GTREES = enum.auto()
    PYTHON = enum.auto()


@functools.lru_cache(maxsize=4096)
def owner_of_file(file: str) -> Owner:
    if file.startswith("<"):
        return Owner.PYTHON if file.startswith("<frozen ") else Owner.USER
    try:
        path = os.path.realpath(file)
    except (OSError, ValueError):  # Code may be given any name, and the working folder may be gone.
        return Owner.USER
    # Some installers fill site-packages with links to files that lie elsewhere.
    for folder, owner in _folders():
        if path.startswith(folder) or file.startswith(folder):
            return owner
    return Owner.USER


def is_go_between(file: str) -> bool:
    """Returns whether the file's code only acts for its callers, as JAX's and NumPy's does."""
    return owner_of_file(file) in (Owner.NUMPY, Owner.JAX, Owner.GTREES)


def line_of(origin: Origin) -> str | None:
    """Names the user's line that made an equation, and the library's line if it called one."""
    library = None
    for file, number in internals.lines_of(origin):
        owner = owner_of_file(file)
        if owner is Owner.USER:
            return f"{file}:{number}" + (f", in {library}" if library else "")
        if owner is Owner.LIBRARY:
            library = library or f"{file.rpartition(f'-packages{os.sep}')[2]}:{number}"
    return library


@functools.cache
def _folders() -> list[tuple[str, Owner]]:
    """The first that holds a file tells its owner."""
    jaxs = os.path.dirname(jax.__file__)
    packages = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("scripts")]
    packages += [
        each for each in sys.path if str(each).endswith(("site-packages", "dist-packages"))
    ]
    owners = [
        (internals.GTREES_FOLDER, Owner.GTREES),
        (jaxs, Owner.JAX),
        (f"{jaxs}lib", Owner.JAX),
        (os.path.dirname(np.__file__), Owner.NUMPY),
        *((each, Owner.LIBRARY) for each in packages),
        (sysconfig.get_path("stdlib"), Owner.PYTHON),
    ]
    return [
        (os.path.join(spelling, ""), owner)
        for folder, owner in owners
        for spelling in {folder, os.path.realpath(folder)}
    ]
