"""`python -m gtrees script.py`, which runs a script as `python` would, with gtrees installed."""

import atexit
import builtins
import contextlib
import copy
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from typing import NoReturn

from . import _clock, _imports, _quick_exit, _quick_imports

_USAGE = """usage: python -m gtrees [--report] SCRIPT [ARGUMENT ...]
       python -m gtrees [--report] -m MODULE [ARGUMENT ...]
       python -m gtrees --clear-cache

Runs a program with jax.jit and JAX's eager operations routed through gtrees.

  --report       At the end, print to stderr where the time went, and what each function and each
                 line that still goes to JAX has cost, with cause and remedy.
  --clear-cache  Delete the compiled code that gtrees has kept on disk."""

# Each has a route, and may be what imports JAX. It can be routed only when its own import ends.
_IMPORTERS_OF_JAX = ("equinox",)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--clear-cache"]:
        if arguments[1:]:
            _refuse(f"--clear-cache takes no arguments\n{_USAGE}")
        _clear_cache()
        return
    wants_report = arguments[:1] == ["--report"]
    arguments = arguments[wants_report:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv or sys.argv[0].startswith("-"):
        problem = f"unknown option {sys.argv[0]}" if sys.argv else "name a script or a module"
        _refuse(f"{problem}\n{_USAGE}")
    if not is_module and not os.path.exists(sys.argv[0]):
        _refuse(f"can't open file {os.path.abspath(sys.argv[0])!r}: No such file or directory")
    _quick_imports.start()
    _quick_exit.start()
    _install_with_jax()
    if wants_report:
        _report_at_exit()
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            _run_script(sys.argv[0])
    except Exception as error:
        traceback = _from_the_program(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1)


def _refuse(problem: str) -> NoReturn:
    print(f"python -m gtrees: {problem}", file=sys.stderr)
    sys.exit(2)


def _clear_cache() -> None:
    # A script may still change the environment, so the settings are not read before they must be.
    from ._base.config import config
    from ._cache import folder

    if not (path := config.cache_dir):
        print("The cache is turned off, as GTREES_CACHE_DIR is empty.")
        return
    try:
        count, size = folder.clear(path)
    except OSError as error:
        _refuse(f"cannot clear {path}: {error.strerror or error}")
    print(f"Deleted {count:,} entries, {size / 1e6:,.1f} MB, from {path}.")


def _install_with_jax() -> None:
    """Has gtrees imported and installed as soon as the program has imported JAX, or gtrees."""
    package = sys.modules["gtrees"]
    if package._is_starting_command:
        # The package is still empty. It is forgotten, so that its next import is an ordinary one.
        del sys.modules["gtrees"]
        sys.meta_path.insert(0, _SamePackage(package))
    for name in _IMPORTERS_OF_JAX:
        _imports.watch(name)
    _imports.after("jax", lambda _: importlib.import_module("gtrees"))
    _imports.after("gtrees", lambda complete: complete.install())


class _SamePackage:
    """Finds gtrees where this command came from, which the script's `sys.path` may not lead to."""

    def __init__(self, package: types.ModuleType) -> None:
        self._spec = package.__spec__

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        return copy.copy(self._spec) if name == "gtrees" else None


def _report_at_exit() -> None:
    """This exit handler precedes the program's, so the report follows all that those print."""
    _clock.start()
    process = os.getpid()
    report: Callable[[], object] = _nothing_to_report

    def start(_: types.ModuleType) -> None:
        nonlocal report
        from ._api.report import summary

        summary.start_timing()
        report = summary.Summary

    @atexit.register
    def print_report() -> None:
        if os.getpid() != process:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # The program may have replaced or closed `sys.stderr`.
        with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as errors:
            errors.write(f"\n{' gtrees report ':=^100}\n{report()}\n")

    _imports.after("gtrees", start)


def _nothing_to_report() -> str:
    return "The program did not import JAX."


def _run_script(name: str) -> None:
    """`runpy` would take the script's module away at its end, while its threads may still run."""
    path = os.path.abspath(name)
    if not sys.flags.safe_path:
        del sys.path[0]  # It is the working folder, which `-m` has put there.
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        runpy.run_path(name, run_name="__main__")
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _from_the_program(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """Drops the frames that started the program."""
    starters = (globals(), vars(runpy))
    while traceback and any(traceback.tb_frame.f_globals is each for each in starters):
        traceback = traceback.tb_next
    return traceback


if __name__ == "__main__":
    main(sys.argv[1:])
