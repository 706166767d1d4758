"""Notices a read of a traced value whose error the user's code has caught.

Under `jax.jit`, an `if` on an array raises. Inside `try: ... except Exception:` the trace then goes
on through the handler, and so every call would take the handler. JAX also caches that trace, which
is why the reads of all traces are noted, and not only of those that gtrees has asked for.
"""

import collections
import sys
import traceback

import jax

from .._base import internals
from .._base.config import config
from .._base.owners import Owner, owner_of_file
from .._base.types import Jaxpr

_MAX_TRACES = 4096
# Code that names one of these errors expects it, and means its handler to run under any jit.
_EXPECTED = frozenset(name for name in dir(jax.errors) if "Tracer" in name or "Concret" in name)

# By id. Each value keeps its id from being used again.
_traces_with_reads: collections.OrderedDict[int, object] = collections.OrderedDict()


def has_caught_read(jaxpr: Jaxpr) -> bool:
    """Whether the user's code read a value in the trace that has, even so, ended in this jaxpr."""
    return config.branches and id(internals.identity_of_trace(jaxpr)) in _traces_with_reads


def _note_read(trace: object, traced_function: str) -> None:
    # The first frame outside JAX's methods of the tracer is the one that wants the value.
    frame = internals.asker_of_value(sys._getframe(1))
    frames = [each for each, _ in traceback.walk_stack(frame)]
    root = next((i for i, each in enumerate(frames) if internals.makes_jaxpr(each.f_code)), None)
    if any(_EXPECTED.intersection(each.f_code.co_names) for each in frames[:root]):
        return
    # A library that catches the error knows that it is being traced.
    reader = frame.f_code.co_filename
    if owner_of_file(reader) is Owner.USER or f" at {reader}:" in traced_function:
        _traces_with_reads[id(trace)] = trace
        if len(_traces_with_reads) > _MAX_TRACES:
            _traces_with_reads.popitem(last=False)


internals.on_refused_read(_note_read)
