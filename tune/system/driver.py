"""NVIDIA's driver, through ctypes: which GPU is here, and the few calls that TVM does not offer."""

from __future__ import annotations

import ctypes
import re
from functools import cache
from typing import Any

from fusetune.core.device import GPU_ARCHITECTURES, Gpu
from fusetune.core.errors import FusetuneError
from fusetune.system.cuda_packages import EXTRAS

_OLDEST_CUDA = min(EXTRAS)

# From CUdevice_attribute in cuda.h.
_CLOCK_KHZ, _MULTIPROCESSORS, _MEMORY_KHZ, _BUS_BITS, _L2_BYTES = 13, 16, 36, 37, 38
_RESIDENT_THREADS, _MAJOR, _MINOR, _SHARED_BYTES = 39, 75, 76, 81

_EVENT_DISABLE_TIMING = 2


class NoGpuError(FusetuneError):
    """There is no GPU that can be used. The message is a clause that says why."""


class OutdatedGpuError(NoGpuError):
    """There is a GPU, but it or its driver is too old."""


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: Any) -> None:
    """Call the driver, and raise RuntimeError with the name of any failure."""
    if status := getattr(_library(), name)(*args):
        text = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(text))
        raise RuntimeError(f"{name} gave {text.value.decode() if text.value else status}")


def handle(name: str, *args: Any) -> ctypes.c_void_p:
    """Return what a function of the driver puts into its first argument."""
    made = ctypes.c_void_p()
    call(name, ctypes.byref(made), *args)
    return made


def untimed_event() -> ctypes.c_void_p:
    return handle("cuEventCreate", _EVENT_DISABLE_TIMING)


def _integer(name: str, *args: int) -> int:
    value = ctypes.c_int()
    call(name, ctypes.byref(value), *args)
    return value.value


def release() -> int:
    """Return the CUDA release that the driver is for: 13020 for 13.2."""
    return _integer("cuDriverGetVersion")


def spelled(release: int) -> str:
    return f"{release // 1000}.{release % 1000 // 10}"


def usable_majors() -> list[int]:
    """Return the CUDAs whose code and runtime the driver takes, newest first. With none, all."""
    try:
        newest = max(release() // 1000, _OLDEST_CUDA)
    except (OSError, RuntimeError):
        return list(EXTRAS)
    return [each for each in EXTRAS if each <= newest]


@cache
def primary_context(index: int) -> ctypes.c_void_p:
    """Return the context that TVM, torch and every other user of CUDA's runtime work in."""
    return handle("cuDevicePrimaryCtxRetain", _integer("cuDeviceGet", index))


def gpu_index(name: object) -> int | None:
    """Return N of `cuda:N`, or None for any other name."""
    found = re.fullmatch(r"cuda:([0-9]{1,6})", str(name))
    return int(found[1]) if found else None


@cache
def local_gpu(index: int = 0) -> Gpu:
    """Describe one of the GPUs that this process may use, or raise NoGpuError."""
    try:
        call("cuInit", 0)
        version, count = release() // 1000, _integer("cuDeviceGetCount")
    except OSError as error:
        raise NoGpuError("there is no NVIDIA driver (libcuda.so.1)") from error
    except RuntimeError as error:
        raise NoGpuError(f"the NVIDIA driver offers no GPU ({error})") from error
    if version < _OLDEST_CUDA:
        raise OutdatedGpuError(
            f"the NVIDIA driver is for CUDA {version}, and one for CUDA {_OLDEST_CUDA} or later "
            "(525 or later) is needed"
        )
    if index >= count:
        raise NoGpuError(
            f"there is no GPU {index}: this process sees {count}, and they count from 0"
        )
    device = _integer("cuDeviceGet", index)

    def read(attribute: int) -> int:
        return _integer("cuDeviceGetAttribute", attribute, device)

    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    gpu = Gpu(
        model=name.value.decode(errors="replace"),
        isa=f"sm_{read(_MAJOR)}{read(_MINOR)}",
        multiprocessors=read(_MULTIPROCESSORS),
        resident_threads=read(_RESIDENT_THREADS),
        shared_bytes=read(_SHARED_BYTES),
        l2_bytes=read(_L2_BYTES),
        megahertz=read(_CLOCK_KHZ) // 1000,
        # Two transfers a clock. GPUs that share the host's memory may report none.
        gigabytes_per_second=read(_MEMORY_KHZ) * read(_BUS_BITS) // 4_000_000 or 100,
    )
    oldest = next(iter(GPU_ARCHITECTURES.values()))
    if gpu.capability < oldest.capability:
        raise OutdatedGpuError(f"the GPU ({gpu}) is older than {oldest.isa}")
    return gpu


def gpu_here() -> Gpu | None:
    try:
        return local_gpu()
    except NoGpuError:
        return None
