"""Compiles source with NVRTC, which NVIDIA's Python package holds. It is loaded on first use."""

import contextlib
import ctypes
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._cache import disk, surroundings, terminal, times
from .graph import Unsupported

TITLE = "a loop as one kernel"
_PACKAGES = {13: "nvidia.cu13", 12: "nvidia.cuda_nvrtc"}
_OPTIONS = ("--std=c++17", "--disable-warnings")


def compile(text: str, architecture: int, driver: int) -> bytes:
    """Returns machine code for a driver of that major version of CUDA. Raises `Unsupported`."""
    library = compiler_for(architecture, driver)
    options = [each.encode() for each in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
    began = time.perf_counter()
    key = f"nvrtc {_version(library)} {options} {surroundings.describe()} {text}"
    if (code := disk.read(key)) is not None:
        times.add_load(began)
        return code
    with terminal.announcing(TITLE):
        code = _compile(library, text, options)
    times.add_compile(began)
    disk.write(key, code)
    return code


def _compile(library: ctypes.CDLL, text: str, options: list[bytes]) -> bytes:
    program = ctypes.c_void_p()
    if library.nvrtcCreateProgram(
        ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None
    ):
        raise Unsupported("NVRTC could not start")
    try:
        array = (ctypes.c_char_p * len(options))(*options)
        if library.nvrtcCompileProgram(program, len(options), array):
            log = _fetch(program, library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog)
            raise Unsupported(f"NVRTC failed: {log.decode(errors='replace').strip()[:400]}", True)
        return _fetch(program, library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def compiler_for(architecture: int, driver: int) -> ctypes.CDLL:
    """Returns the newest library that knows the GPU, and whose code the driver can load."""
    libraries = [each for major in _PACKAGES if major <= driver and (each := _load(major))]
    if not libraries:
        raise Unsupported("NVRTC is missing, which gtrees[cuda12] or gtrees[cuda13] brings", True)
    for library in libraries:
        if architecture in _architectures(library):
            return library
    raise Unsupported(f"the installed NVRTC does not know the architecture sm_{architecture}", True)


@functools.cache
def _load(major: int) -> ctypes.CDLL | None:
    name = f"libnvrtc.so.{major}"
    for folder in _folders(_PACKAGES[major]):
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(str(folder / name))
            # NVRTC later asks for this by name, and does not look in its own folder.
            for builtins in folder.glob(f"libnvrtc-builtins.so.{major}*"):
                ctypes.CDLL(str(builtins))
            return library
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name)
    return None


def _folders(package: str) -> Iterator[Path]:
    with contextlib.suppress(ImportError):
        if spec := importlib.util.find_spec(package):
            yield from (Path(each) / "lib" for each in spec.submodule_search_locations or ())


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _architectures(library: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(numbers)
    return list(numbers)


def _fetch(
    program: ctypes.c_void_p, get_size: Callable[..., Any], get: Callable[..., Any]
) -> bytes:
    size = ctypes.c_size_t()
    if get_size(program, ctypes.byref(size)):
        raise Unsupported("NVRTC gave no result")
    data = ctypes.create_string_buffer(size.value)
    if get(program, data):
        raise Unsupported("NVRTC gave no result")
    return data.raw
