"""Notices if a library calls code of the user's that the proof has not read.

The proof reads the methods that some code names. NumPy, Flax and Python itself also call methods
that only they name, such as `mean`, `unbox` and `keys`.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

from .._base import internals
from .._base.owners import Owner, owner_of_file
from .code import Unproved

_HOOK_FILES = {internals.MONITORING_FILE, logging.__file__, "<frozen importlib._bootstrap>"}
_FORM_FILE = os.path.join(os.path.dirname(__file__), "form.py")


class _Stop(BaseException):
    """Ends the run before the code has begun. A library may catch any ordinary exception."""


@dataclasses.dataclass
class Codes:
    """The code objects that a proof has come across, by their addresses."""

    read: dict[int, types.CodeType] = dataclasses.field(default_factory=dict)
    skipped: dict[int, types.CodeType] = dataclasses.field(default_factory=dict)

    def add(self, code: types.CodeType) -> None:
        self.read[id(code)] = code
        for constant in code.co_consts:
            if type(constant) is types.CodeType:
                self.add(constant)

    def skip(self, member: Any) -> None:
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if type(function) is types.FunctionType:
            self.skipped[id(function.__code__)] = function.__code__

    @contextlib.contextmanager
    def only_those_read(self) -> Iterator[None]:
        """Raises `Unproved` if other code of the user's runs on this thread in the block."""
        strays: list[types.CodeType] = []
        allowed = set(self.read)

        def on_call(frame: types.FrameType, _event: str, _argument: Any) -> None:
            if id(code := frame.f_code) in allowed:
                return
            if id(code) in self.skipped and not _is_signal_handler(frame):
                strays.append(code)
                raise _Stop
            # Any other may be a finalizer or a hook, which must not be cut short.
            if owner_of_file(code.co_filename) is Owner.USER and not _is_harmless(frame):
                strays.append(code)
            allowed.add(id(code))

        outer = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        except _Stop:
            pass
        finally:
            sys.settrace(outer)
        if strays:
            where = f"{strays[0].co_filename}:{strays[0].co_firstlineno}"
            raise Unproved(f"has `{strays[0].co_name}`, which only a library names", where)


def _is_signal_handler(frame: types.FrameType) -> bool:
    return any(each is frame.f_back for each in frame.f_locals.values())


def _is_harmless(frame: types.FrameType) -> bool:
    """Returns whether a library has written the code for a class, or has called it as a hook."""
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    inside = itertools.takewhile(lambda file: file != _FORM_FILE, files)
    return files[0].startswith(("<string>", "<generated")) or not _HOOK_FILES.isdisjoint(inside)
