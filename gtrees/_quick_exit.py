"""Spares Python its last garbage collections, where they could do nothing but free memory.

With JAX loaded they take half a second or more. They are also what closes a file that a script has
left open. So they are skipped only if no object has anything left to do as it is destroyed.
"""

import atexit
import contextlib
import dis
import gc
import importlib.machinery
import io
import itertools
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import _quick_imports

# Python cannot tell what a compiled type does as it is destroyed. Those of these packages only free
# memory, or else hold a Python file, which is looked at by itself.
_ONLY_FREE_MEMORY = re.compile(
    r"gtrees|jaxlib|jax_cuda\d+_plugin|ml_dtypes|numpy|scipy|PIL|charset_normalizer|contourpy|h5py"
    r"|kiwisolver|markupsafe|matplotlib|msgpack|optree|pandas|psutil|simplejson|sklearn|wcwidth|yaml"
)
# These parts of the standard library write as they close, and tell nobody.
_DATABASES = ("_dbm", "_gdbm")
_CONNECTION = ("sqlite3", "Connection")
# The callbacks that these modules give to weak references only drop an entry from a table.
_KEEPERS_OF_TABLES = ("weakref", "_weakrefset", "logging", "jax", "gtrees")
# Python, nanobind and ctypes keep their own tables with callbacks of these types.
_COMPILED_CALLBACKS = ("builtin_function_or_method", "nb_func", "DictRemover")
_MONITOR_SECONDS = 0.05


def start() -> None:
    """The first exit handler runs last, so the program's own have ended by then."""
    atexit.register(_freeze_if_safe)


def _freeze_if_safe() -> None:
    # Objects that are frozen already are not listed.
    if "jax" not in sys.modules or gc.get_debug() or _quick_imports.program_has_frozen_objects():
        return
    with contextlib.suppress(Exception):  # What cannot be looked at is left to Python.
        if _is_last_thread() and not _has_open_hdf5_file() and next(_unfinished(), None) is None:
            gc.freeze()


def _is_last_thread() -> bool:
    """Another may still open a file, and fails if our list holds a tuple that it is filling."""
    for thread in threading.enumerate():
        if type(thread).__name__ == "TMonitor":  # tqdm has told it to end, without waiting.
            thread.join(_MONITOR_SECONDS)
    return len(sys._current_frames()) == 1


def _has_open_hdf5_file() -> bool:
    files = sys.modules.get("h5py.h5f")
    return bool(files and files.get_obj_count(types=files.OBJ_ALL & ~files.OBJ_DATATYPE))


def _unfinished() -> Iterator[object]:
    """Yields each object that may act as it is destroyed, and each module whose types may."""
    from ._base import internals

    objects = gc.get_objects()
    kinds = list(map(type, objects))
    tests = {x: test for x in set(kinds) - {internals.TrueArray} if (test := _test_for(x))}
    suspects = itertools.compress(objects, map(tests.__contains__, kinds))
    return (x for x in suspects if not tests[type(x)](x))


def _test_for(kind: type) -> Callable[[Any], bool] | None:
    """Returns what tells whether an instance has nothing left to do, unless none ever has."""
    # Python 3.11 closes a connection without a `__del__`.
    acting = (x for x in kind.__mro__ if "__del__" in vars(x) or _name(x) == _CONNECTION)
    owner = next(acting, None)
    if owner is None and issubclass(kind, types.ModuleType):
        return _has_no_type_that_acts
    if owner is None:
        return _has_no_callback_that_acts if issubclass(kind, _WEAK_TYPES) else None
    if issubclass(kind, io.IOBase) and kind.__module__ == "_io":
        return _is_done_with_file
    return _TESTS.get(_name(owner), lambda _: False)


def _name(kind: type) -> tuple[str, str]:
    return str(getattr(kind, "__module__", "")).partition(".")[0], kind.__name__


def _has_no_type_that_acts(module: types.ModuleType) -> bool:
    # Asking a lazy module for an attribute would import it.
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    if spec is not None and spec.name in _DATABASES:
        return False
    if spec is None or not isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        return True
    package = spec.name.partition(".")[0]
    return package in sys.stdlib_module_names or bool(_ONLY_FREE_MEMORY.fullmatch(package))


def _has_no_callback_that_acts(reference: Any) -> bool:
    # A proxy would pass `__callback__` on to its object. Its callback is all that it holds.
    is_proxy = type(reference) in weakref.ProxyTypes
    callback = next(iter(gc.get_referents(reference)), None) if is_proxy else reference.__callback__
    if callback is None or type(callback).__name__ in _COMPILED_CALLBACKS:
        return True
    return callback.__module__.partition(".")[0] in _KEEPERS_OF_TABLES


def _is_done_with_file(file: Any) -> bool:
    """Python flushes `sys.stdout` and `sys.stderr` whatever it collects."""
    if type(file) in (io.BytesIO, io.StringIO) or file.closed:
        return True
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        buffer = stream.buffer if type(stream) is io.TextIOWrapper else None
        if buffer and any(file is each for each in (stream, buffer, getattr(buffer, "raw", None))):
            return True
    return False


def _is_done_with_generator(generator: Any) -> bool:
    """Closing one runs its code only inside `try` or `with`, and closes what it yields from."""
    if not generator.gi_suspended:
        return True
    catches = any(x.opname == "PUSH_EXC_INFO" for x in dis.get_instructions(generator.gi_code))
    return not catches and generator.gi_yieldfrom is None


_WEAK_TYPES = (weakref.ref, *weakref.ProxyTypes)
# Each key is the package and the name of a class that defines `__del__`.
_TESTS: dict[tuple[str, str], Callable[[Any], bool]] = {
    ("builtins", "generator"): _is_done_with_generator,
    ("joblib", "ResourceTracker"): lambda tracker: tracker._pid is None,
    ("multiprocessing", "ResourceTracker"): lambda tracker: tracker._pid is None,
    ("tqdm", "tqdm"): lambda bar: bar.disable,
}
