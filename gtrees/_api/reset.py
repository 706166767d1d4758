"""What concerns the whole process: the extension's hooks, `reset`, new settings, and exit."""

import atexit
import weakref
from collections.abc import Callable
from typing import Any

import jax

from .. import _ops
from .._base import forks, hooks, internals, libraries, log
from .._base.config import config, on_change
from .._cache import executables
from .._compile import store
from ..memory import _errors
from .report import unrouted

planners: weakref.WeakSet[Any] = weakref.WeakSet()
caches: list[Callable[[], None]] = [store.clear]
"""Each empties a cache that holds executables."""


def reset() -> None:
    """Drops executables, recordings and graph trees, and returns free memory to the system.

    Results that are held stay valid, and the counters go on counting.

    >>> y = gtrees.jit(jnp.exp)(0.0)
    >>> gtrees.reset()
    >>> float(y)
    1.0
    """
    _drop_executables()
    for device in _started_devices():
        device.wait()
        device.trim()


def _started_devices() -> list[_ops.Device]:
    return [device for device in _ops.Device.all() if device.is_started]


def _drop_executables() -> None:
    for planner in list(planners):
        planner.adapter.forget(planner, is_for_good=False)
    for clear in caches:
        clear()


def forget_function(fun: Callable[..., Any]) -> None:
    """Hears that JAX has dropped its traces of `fun`, which all wrappers of it have shared."""
    shelf = store.Shelf.of(fun)
    for planner in list(planners):
        if planner.fun is fun or planner.shelf is shelf:
            planner.adapter.forget(planner, is_for_good=True)
            planner.shelf.clear()
            planner.whole.forget_draws()


class _JaxCache:
    """Lets `jax.clear_caches()` reach gtrees."""

    cache_clear = staticmethod(_drop_executables)


def _apply_config() -> None:
    _drop_executables()
    for device in _started_devices():
        device.configure(config.pool_limit, config.poison)


def _annotate_calls(is_profiling: bool) -> None:
    _ops.annotate_calls(jax.profiler.TraceAnnotation if is_profiling else None)


@atexit.register
def _finish_work() -> None:
    """Queued work needs JAX's clients, whose own exit handlers run after this one."""
    if forks.is_stranded():
        return  # The threads and the queues were the parent's.
    has_busy_daemon = _ops.hold_back_other_threads()
    # JAX waits for its CPU client by destroying it, which gtrees prevents by keeping it alive. A
    # daemon in the middle of a call also keeps it alive, so then JAX alone would not wait either.
    if not has_busy_daemon:
        internals.finish_cpu_work()
    _drop_executables()
    for device in _started_devices():
        device.wait()


_ops.set_hooks(
    hooks.Functions(
        unrouted.describe_array,
        internals.sharding_on,
        internals.on_one_device,
        log.is_logging,
        _errors.out_of_memory,
        _errors.stray_blocks,
        libraries.layout_of,
    )
)
executables.intercept()
internals.on_clear_caches(_JaxCache)
internals.on_clear_cache(forget_function)
internals.on_profiling(_annotate_calls)
jax.monitoring.register_event_duration_secs_listener(unrouted.hear_duration)
on_change(_apply_config)
