"""Tells the report of the calls that operations leave to JAX."""

import enum
import math
import sys
import types
from typing import Any

import jax
import numpy as np

from .. import _clock, _ops
from .._api.report import causes, places, unrouted
from .._api.report.causes import Cause
from .._api.report.lines import Amount, Key, Notes, ledger
from .._base import internals
from .._base.array import ARRAY_TYPES
from .._base.types import Args, Kwargs
from . import operands, stacking

# These are the limits of ops/python/call/operands.cc.
_MAX_ITEMS = 32
_MAX_DEPTH = 6
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, type, enum.Enum, np.dtype, np.generic),
    *(jax.sharding.NamedSharding, jax.sharding.PartitionSpec, _ops.Operation),
)

_STACKERS = ("array", "asarray", "stack")
_CAUSES = {"cold": causes.COLD, "raised": causes.RAISED, "setting": causes.SETTING}
_MANY = Cause(
    f"gtrees does not take over calls with more than {_MAX_ITEMS} items in a list, or many lists.",
    "Keep the items in one array, or join them once after the loop.",
)
_SPREAD = Cause(
    "gtrees does not take over calls on arrays that are sharded or in another kind of memory.",
    causes.INTO_JIT,
)
_HUGE = Cause(
    "gtrees does not take over calls with a number that overflows 32 bits.",
    "Pass it as a NumPy scalar of the dtype that you mean.",
)


def note(
    name: str, why: str | Cause, args: Args, kwargs: Kwargs, seconds: float, nth: int, notes: Notes
) -> int:
    """Does the work of `hooks.OperationHooks.left_to_jax`."""
    compiles = int(unrouted.has_compiled_within(seconds))
    loads = int(unrouted.has_only_loaded_within(seconds))
    count = ledger.operations.pick()
    if name in _STACKERS and stacking.is_for_the_host(args, kwargs):
        _clock.charge(_clock.Part.STEPS, seconds)
        return ledger.operations.to_skip
    seconds = _clock.charge(_clock.Part.JAX, seconds) * ledger.is_timing
    if found := places.find(sys._getframe()):
        if why == "arguments":
            cause = _objection((*args, *kwargs.values()), 0) or _MANY
        else:
            cause = _CAUSES[why] if isinstance(why, str) else why
        key = Key(*found, name, cause)
        amount = Amount(count, count * (nth == 1), seconds, loads=count * loads, guesses=count - 1)
        amount.compiles, amount.compile_seconds = count * compiles, seconds * compiles
        amount.recompiles = amount.compiles * (nth > 1)
        ledger.add(key, amount)
        if cause is causes.COLD:
            notes.setdefault(key, Amount()).add(amount)
    return ledger.operations.to_skip


def _objection(value: Any, depth: int) -> Cause | None:
    """Says why an argument is one that only JAX can take."""
    kind = type(value)
    if kind is slice:
        return _objection((value.start, value.stop, value.step), depth)
    if kind in (tuple, list, dict):
        if len(value) > _MAX_ITEMS or depth > _MAX_DEPTH:
            return _MANY
        items = value.values() if kind is dict else value
        return next(filter(None, (_objection(each, depth + 1) for each in items)), None)
    if kind in operands.NUMBERS:
        fits = -(2**31) <= value < 2**31 if kind is int else not _overflows(complex(value))
        return None if fits else _HUGE
    if kind in (*ARRAY_TYPES, internals.KeyArray):
        sharding = value.sharding
        if internals.on_one_device(sharding) and value.committed:
            return None
        device, *others = sharding.device_set
        return _SPREAD if others or sharding != internals.sharding_on(device) else None
    if kind in (str, bool, np.ndarray) or issubclass(kind, _CONSTANTS):
        return None
    return Cause(
        f"gtrees does not take over calls with an argument of type {kind.__name__}.",
        "Pass arrays, numbers or plain tuples, or move the line into a jitted function.",
    )


def _overflows(number: complex) -> bool:
    return any(_LARGEST_FLOAT < abs(part) < math.inf for part in (number.real, number.imag))
