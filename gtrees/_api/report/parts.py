"""Says where the run's time went, which the report starts with."""

import time
from typing import Any, NamedTuple

import jax

from ... import _clock
from ..._base import internals
from ..._clock import Part


class Share(NamedTuple):
    """The time of one part of the run."""

    name: str
    seconds: float
    remark: str


def watch_jax() -> None:
    """Has the clock charged with what JAX does before XLA's compiles."""
    internals.on_starting_devices(lambda seconds: _clock.charge(Part.DEVICES, seconds))
    jax.monitoring.register_event_duration_secs_listener(_hear_duration)


def _hear_duration(event: str, duration_secs: float, **_: Any) -> None:
    if event in internals.TRACING_EVENTS:
        _clock.charge(Part.TRACING, duration_secs)


def shares() -> tuple[float, list[Share]]:
    """Returns the seconds of the run so far and its parts, or no parts if it is not timed."""
    if _clock.began is None:
        return 0, []
    whole, seconds, counts = time.perf_counter() - _clock.began, _clock.seconds, _clock.counts
    remarks = {
        Part.TRACING: "with lowering and capturing, which no cache saves",
        Part.COMPILING: f"{counts[Part.COMPILING]:,} compiled",
        Part.LOADING: f"{counts[Part.LOADING]:,} loaded from disk",
        Part.STEPS: "jitted calls and eager operations that gtrees ran",
    }
    if others := counts[Part.BACKGROUND]:
        remarks[Part.COMPILING] += f", and {others:,} more in the background"
    parts = (each for each in Part if each is not Part.BACKGROUND)
    found = [Share(each.value, seconds[each], remarks.get(each, "")) for each in parts]
    if (rest := whole - sum(each.seconds for each in found)) < 0:
        return whole, [*found, Share("the rest", 0, "unknown, as the program's threads overlap")]
    return whole, [*found, Share("the rest", rest, "other Python, and waiting for results")]
