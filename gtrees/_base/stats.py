"""Counters."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from .. import _ops
from .types import Device


@dataclasses.dataclass(frozen=True)
class Stats:
    """Each launch counts as exactly one of `recordings`, `replays` and `fallbacks`."""

    calls: int
    """Calls made outside any JAX transformation."""
    traces: int
    """Times that the function's Python was traced."""
    compiles: int
    """Executables that XLA compiled."""
    captures: int
    """Executables made to run on the pool."""
    recordings: int
    """Launches that first had to make a recording."""
    replays: int
    """Launches of a recording that existed."""
    repoints: int
    """Slots whose address was changed in a recording."""
    restores: int
    """Checkpoints restored to add a node to the graph tree."""
    fallbacks: int
    """Launches that ran plain."""
    handoffs: int
    """Launches that went through a thread or queue other than the caller's or their device's."""


def add_up(counters: Iterable[_ops.Counters]) -> Stats:
    counters = list(counters)
    fields = dataclasses.fields(Stats)
    return Stats(*(sum(getattr(each, field.name) for each in counters) for field in fields))


def stats(device: Any = None) -> Stats:
    """Returns the counters of one `jax.Device`, or of all, since the process began.

    >>> before = gtrees.stats().calls
    >>> _ = gtrees.jit(jnp.sin)(1.0)
    >>> gtrees.stats().calls - before
    1
    """
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(f"gtrees.stats takes one of jax.devices(), or None for all: {device!r}")
    devices = _ops.Device.all() if device is None else [_ops.Device.of(device)]
    return add_up(each.counters for each in devices)


class Tally:
    """Counts for a function and for the device that it runs on."""

    def __init__(self, function: _ops.Counters, device: Device) -> None:
        self._function, self._device = function, device

    def on(self, device: Device) -> "Tally":
        return Tally(self._function, device)

    def add(self, name: str) -> None:
        for counters in (self._function, _ops.Device.of(self._device).counters):
            setattr(counters, name, getattr(counters, name) + 1)
