"""Loads TVM's CUDA library, on a CUDA runtime that this machine's driver can serve.

TVM's wheel is linked against CUDA 13's runtime, which refuses a driver for CUDA 12. The few
functions of it that a module uses are the same in both. So there, a copy asks for CUDA 12's.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from functools import cache

from fusetune.core.errors import FusetuneError
from fusetune.system import cuda_packages, driver
from fusetune.system.installation import package_folder

LINKED_MAJOR = 13
TVM_LIBRARY = "libtvm_runtime_cuda.so"


def _cudart(major: int) -> str:
    return f"libcudart.so.{major}"


def _elf_hash(name: bytes) -> bytes:
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ value >> 24 & 0xF0) & 0x0FFFFFFF
    return value.to_bytes(4, "little")


def relinked(library: bytes, major: int) -> bytes:
    """Return TVM's library for that release. One string names the runtime's file and its symbols'
    version, and the entry that asks for the version starts with its hash.
    """
    old, new = (_cudart(each).encode() for each in (LINKED_MAJOR, major))
    return library.replace(old, new).replace(_elf_hash(old), _elf_hash(new), 1)


def _loaded(major: int) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(_cudart(major), os.RTLD_NOLOAD)
    return None


def _load(major: int) -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(cuda_packages.library("cudart", major)))
    path = package_folder("tvm") / "lib" / TVM_LIBRARY
    if major == LINKED_MAJOR:
        ctypes.CDLL(str(path))
        return runtime
    # It stays open: the loader knows a library by its path, which a later file would get.
    copy = os.memfd_create(TVM_LIBRARY)
    with open(copy, "wb", closefd=False) as file:
        file.write(relinked(path.read_bytes(), major))
    ctypes.CDLL(f"/proc/self/fd/{copy}")
    return runtime


def _runtime_of_tvm() -> ctypes.CDLL:
    """`import tvm` has CUDA only if the runtime is on the loader's path, which pip's is not."""
    import tvm  # Not above: a bundle is made without it.

    majors, failures = driver.usable_majors(), []
    if tvm.get_global_func("device_api.cuda", allow_missing=True) is not None:
        major, runtime = next((m, found) for m in cuda_packages.EXTRAS if (found := _loaded(m)))
        if major not in majors:
            raise FusetuneError(
                f"TVM has started on {_cudart(major)}, which the driver (CUDA "
                f"{driver.spelled(driver.release())}) is too old for; install NVIDIA's driver 580 "
                f"or later, or else a build of torch for CUDA {majors[0]}, with no "
                f"{_cudart(major)} on the loader's path"
            )
        return runtime
    for major in majors:
        try:
            return _load(major)
        except OSError as error:
            failures.append(error)
    raise FusetuneError(
        f"cannot load CUDA's runtime ({failures[0]}); pip install "
        f"{cuda_packages.RUNTIMES[majors[0]]}"
    ) from failures[0]


@cache
def cuda_runtime() -> ctypes.CDLL:
    """As for TVM's own calls, the loader looks among the process's global symbols first."""
    runtime, process = _runtime_of_tvm(), ctypes.CDLL(None)
    return process if hasattr(process, "cudaGetDevice") else runtime
