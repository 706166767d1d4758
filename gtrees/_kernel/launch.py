"""The fourth stage: compiles a kernel's source, loads it, and traces calls of it.

ops/cuda/kernels.cc launches it for XLA, so a capture finds it among XLA's own kernels.
"""

import functools
import hashlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import jax
import numpy as np

from .. import _clock, _compile, _ops
from .._base.types import Device, Leaf
from .._cache import terminal
from .._compile import background, deferred
from .._compile.equations import KERNEL_CALL
from . import nvrtc
from .graph import Unsupported
from .schedule import Card
from .source import Source

MOST_KERNELS = 4096
# The driver sets this much aside for each thread that the GPU could run at once.
_MOST_LOCAL_BYTES = 2048

_loaded: set[int] = set()
# A compile stays here until its kernel is loaded, or its failure has refused the loop.
_compiles: dict[int, Future[bytes]] = {}


def card_of(device: Device) -> Card:
    """Starts the device if need be. Raises `Unsupported` unless kernels can be compiled for it."""
    architecture, processors, shared_bytes, driver = _ops.cuda.card_of(_compile.started(device))
    nvrtc.compiler_for(architecture, driver)
    return Card(architecture, processors, shared_bytes)


def key_of(source: Source, device: Device) -> int:
    """Returns the number by which a call names the kernel. It is the same in every process."""
    digest = hashlib.sha256(f"{device.id} {_shape(source)} {source.text}".encode()).digest()
    return int.from_bytes(digest[:8], signed=True)


def load(source: Source, device: Device) -> None:
    """Raises `Unsupported`. If it may, it compiles on a thread and puts the loading off."""
    if (key := key_of(source, device)) in _loaded:
        return
    if len(_loaded) >= MOST_KERNELS:
        raise Unsupported(f"the process has {MOST_KERNELS:,} kernels already", is_in_loop=True)
    compile = _compiler(source, device)
    if key not in _compiles and deferred.is_allowed():
        _compiles[key] = background.start(source.name, compile)

    def finish() -> None:
        if key not in _loaded:
            future = _compiles.get(key)
            _load_code(key, compile() if future is None else _wait_for(future), source, device)
            _loaded.add(key)
        _compiles.pop(key, None)

    if deferred.is_allowed():
        deferred.put_off(finish)
        return
    try:
        finish()
    finally:
        _compiles.pop(key, None)


def _compiler(source: Source, device: Device) -> Callable[[], bytes]:
    architecture, *_, driver = _ops.cuda.card_of(_compile.started(device))
    return functools.partial(nvrtc.compile, source.text, architecture, driver)


def _wait_for(future: Future[bytes]) -> bytes:
    if not future.done():
        began = time.perf_counter()
        with terminal.announcing(nvrtc.TITLE):
            wait([future])
        _clock.charge(_clock.Part.COMPILING, time.perf_counter() - began, count=0)
    return future.result()


def _load_code(key: int, code: bytes, source: Source, device: Device) -> None:
    started, shape = _compile.started(device), _shape(source)
    try:
        with _compile.between_captures():
            _ops.cuda.load_kernel(started, key, code, source.name, shape, _MOST_LOCAL_BYTES)
    except (RuntimeError, MemoryError) as error:
        raise Unsupported(str(error), is_in_loop=True) from error


def _shape(source: Source) -> tuple[int, int, int]:
    return source.blocks, source.threads, source.shared_bytes


def call(
    key: int,
    inputs: Sequence[Leaf],
    outputs: Sequence[tuple[tuple[int, ...], np.dtype]],
    has_flag: bool = False,
) -> Sequence[Leaf]:
    types = [jax.ShapeDtypeStruct(*each) for each in outputs]
    aliases = {len(inputs) - 1: len(types) - 1} if has_flag else {}
    launch = jax.ffi.ffi_call(KERNEL_CALL, types, input_output_aliases=aliases)
    return launch(*inputs, key=np.int64(key))
