"""Private XLA clients, on which executables run without JAX's dispatch."""

# pyright: reportPrivateImportUsage=false

import contextlib
import functools
import importlib.metadata
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jax._src import xla_bridge

from ..types import Device
from . import streams
from .arrays import copy_to_device, plain_aval
from .classes import SingleDeviceSharding, xla_client

# A thread that still runs at exit is a daemon, and the program may have given up on its work.
_SECONDS_FOR_DAEMONS = 5
_EMPTY_MODULE = """func.func @main() -> tensor<0xf32> {
  %nothing = stablehlo.constant dense<> : tensor<0xf32>
  return %nothing : tensor<0xf32>
}"""

# gtrees never destroys a private client.
_roles: dict[Any, str] = {}


def private_role(client: Any) -> str | None:
    """Returns what sets one of gtrees' own clients apart, or None for any other client."""
    return _roles.get(client)


def _private_device(client: Any, role: str) -> Any:
    _roles[client] = role
    return client.local_devices()[0]


def has_started_clients() -> bool:
    """Returns whether JAX has started its own clients. Unlike JAX's own test, it takes no lock."""
    return bool(xla_bridge._backends)


def finish_cpu_work() -> None:
    """Waits for what JAX's CPU client is computing, as that client does when it is destroyed."""
    if (client := xla_bridge._backends.get("cpu")) is None:
        return
    # A call may outlive its executable and its results, so nothing tells which devices are busy.
    calls = list(_empty_executables(client.local_devices()))
    # These are listed first, so that a thread that ends meanwhile is not missed by both lists.
    of_daemons = streams.of_running_threads()
    # Stream 0 stands for this thread's own.
    ended = [_start(x, stream) for stream in (0, *streams.of_ended_threads()) for x in calls]
    running = [_start(x, stream) for stream in of_daemons for x in calls]
    # The calls of a thread that ended before gtrees was imported are found by their results.
    ended += [] if running else client.live_arrays()
    for each in ended:
        with contextlib.suppress(RuntimeError):  # A call that has failed has ended too.
            each.block_until_ready()
    deadline = time.monotonic() + _SECONDS_FOR_DAEMONS
    while not all(each.is_ready() for each in running) and time.monotonic() < deadline:
        time.sleep(1e-3)


def _start(empty: Any, stream: int) -> Any:
    """Returns an array that is ready once the stream's earlier calls have ended."""
    with xla_client.execution_stream_id(stream):
        return empty.execute_sharded([]).disassemble_into_single_device_arrays()[0][0]


def _empty_executables(devices: Iterable[Any]) -> Iterator[Any]:
    """Goes round JAX, which would log the compile and keep it in the user's cache."""
    data = None
    for device in devices:
        client, options = device.client, xla_client.CompileOptions()
        options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
        place = xla_client.DeviceList((device,)), options
        if data is None:
            empty = client.compile_and_load(_EMPTY_MODULE, *place)
            data = empty.serialize()
        else:
            empty = client.deserialize_executable(data, *place)
        yield empty


def make_inline_cpu_device(single_worker: bool = False) -> Any:
    """A device that starts executables on the calling thread, and returns when they have ended."""
    # XLA takes the size of a client's thread pool from this variable and from nowhere else.
    before = os.environ.get("PJRT_NPROC")
    try:
        if single_worker:
            os.environ["PJRT_NPROC"] = "1"
        client = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
        return _private_device(client, "one worker" if single_worker else "all workers")
    finally:
        if before is None:
            os.environ.pop("PJRT_NPROC", None)
        else:
            os.environ["PJRT_NPROC"] = before


def make_private_cuda_device(ordinal: int) -> Any:
    """A device with streams of its own, on which each buffer is its own driver allocation."""
    options = {
        "platform_name": "cuda",
        "allocator": "platform",
        "preallocate": False,
        "visible_devices": [ordinal],
    }
    return _private_device(xla_client.make_c_api_client("cuda", options), "captures")


def cuda_ordinal(device: Device) -> int | None:
    """None unless it is an NVIDIA GPU."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    return device.local_hardware_id if is_cuda else None


def cuda_plugin_version() -> tuple[int, ...]:
    """Returns the release of the CUDA plugin that JAX has loaded, or () if that is not known."""
    found = (re.fullmatch(r"jax_plugins\.xla_(cuda\d+)", name) for name in list(sys.modules))
    try:
        # Importing the plugin's own module `version` would run git.
        versions = [importlib.metadata.version(f"jax-{each[1]}-pjrt") for each in found if each]
        return min(tuple(map(int, each.split(".")[:3])) for each in versions)
    except (ImportError, ValueError):
        return ()


class BareExecutable:
    """An executable without JAX's dispatch around it, on a private device.

    If it was compiled for another client's device, it is loaded on this one without a compile.
    """

    def __init__(self, compiled: Any, device: Device) -> None:
        executable = compiled.runtime_executable()
        if executable.client is not device.client:
            executable = device.client.deserialize_executable(
                executable.client.serialize_executable(executable),
                executable_devices=xla_client.DeviceList((device,)),
            )
        self._execute = executable.execute_sharded
        self._constants = [put(np.asarray(x), device) for x in compiled._params.const_args]

    def arguments(self, arrays: Iterable[Any]) -> list[Any]:
        return [*self._constants, *arrays]

    @property
    def start(self) -> Callable[[list[Any]], Any]:
        """Takes what `arguments` returned. It runs no bytecode."""
        return self._execute

    def __call__(self, arrays: Iterable[Any]) -> list[Any]:
        results = self._execute(self.arguments(arrays)).disassemble_into_single_device_arrays()
        return [shards[0] for shards in results]


def put(value: np.ndarray, device: Device, committed: bool = True) -> Any:
    aval = plain_aval(value.shape, value.dtype)
    return copy_to_device(value, aval, sharding_on(device), committed).block_until_ready()


@functools.cache
def sharding_on(device: Device) -> Any:
    """The sharding that `jax.jit` gives its results there."""
    return SingleDeviceSharding(device, memory_kind=device.default_memory().kind)
