"""Gives each run of a program the same order in its sets of strings.

Python draws that order anew in each process. A function that loops over such a set, as NumPyro's
SVI does, would then be traced to another program in each run, which the disk cache does not have.
"""

import contextlib
import os
import sys
import zlib

_VARIABLE = "PYTHONHASHSEED"


def pin() -> None:
    """Starts Python afresh with gtrees' seed, unless the user has chosen one or none can be set."""
    # The seed guards a server against keys that collide, so it is not one that others can know.
    own = os.stat(__file__)
    seed = str(zlib.crc32(f"{own.st_ino} {own.st_ctime_ns}".encode()) or 1)
    if os.environ.get(_VARIABLE) == seed:
        del os.environ[_VARIABLE]  # The program and its children see the user's environment.
    elif _VARIABLE not in os.environ and not sys.flags.ignore_environment and not _is_sampled():
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {_VARIABLE: seed})


def _is_sampled() -> bool:
    """Returns whether the parent is a profiler that would lose sight of a restarted Python."""
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/comm", "rb") as name:
        return name.read().strip() in (b"py-spy", b"austin")
    return False
