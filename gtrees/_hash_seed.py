"""Gives each run of a program the same order in its sets of strings.

Python draws that order anew in each process. A function that loops over such a set, as NumPyro's
SVI does, would then be traced to another program in each run, which the disk cache does not have.
The seed is read when Python starts, so Python is restarted, where that changes nothing else.
"""

import contextlib
import os
import sys
import zlib

_VARIABLE = b"PYTHONHASHSEED"
_SAMPLING_PROFILERS = (b"py-spy", b"austin")


def pin() -> None:
    """Starts Python afresh with gtrees' seed, unless the user has chosen one or none can be set."""
    # A run is as right without the seed as with it, so a failure leaves things as they are.
    with contextlib.suppress(OSError, ValueError):
        # The seed guards a server against keys that collide, so it is not one that others can know.
        own = os.stat(__file__)
        seed = b"%d" % (zlib.crc32(b"%d %d" % (own.st_ino, own.st_mtime_ns)) or 1)
        environment = _environment_at_start()
        if os.environb.get(_VARIABLE) == seed:
            del os.environb[_VARIABLE]  # The program and its children see the user's environment.
        elif _VARIABLE not in environment and _is_ordinary_start(environment) and not _is_sampled():
            command = [sys.executable, *sys.orig_argv[1:]]
            os.execve(sys.executable, command, environment | {_VARIABLE: seed})


def _environment_at_start() -> dict[bytes, bytes]:
    """Python has changed `os.environ` since, and a new locale there would end its UTF-8 mode."""
    with open("/proc/self/environ", "rb") as file:
        return dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if entry)


def _is_ordinary_start(environment: dict[bytes, bytes]) -> bool:
    """Returns whether a second start would take the seed and otherwise be just like the first."""
    # The user's start-up code would run twice. Debian's, in the standard library, is harmless.
    hooks = [sys.modules.get(name) for name in ("sitecustomize", "usercustomize")]
    folders = {os.path.dirname(vars(hook).get("__file__") or "") for hook in hooks if hook}
    return (
        not sys.flags.ignore_environment
        and folders <= {os.path.dirname(os.__file__)}
        # Valgrind and heap profilers preload a library, and do not follow into a new program.
        and not environment.get(b"LD_PRELOAD")
        # Python may be embedded in another program, or started through a loader with options.
        and os.path.samefile("/proc/self/exe", sys.executable)
    )


def _is_sampled() -> bool:
    """Returns whether an ancestor is a profiler that would lose sight of a restarted Python."""
    process = os.getppid()
    # The system may hide the processes of other users, which ends the search.
    with contextlib.suppress(OSError):
        while process:
            with open(f"/proc/{process}/stat", "rb") as file:
                start, _, rest = file.read().rpartition(b")")
            if start.partition(b"(")[2] in _SAMPLING_PROFILERS:
                return True
            process = int(rest.split()[1])
    return False
