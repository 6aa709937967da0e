"""NVRTC, nvFatbin and the headers, all of one major release of CUDA.

They are opened by their paths. NVIDIA's Python bindings would take whichever NVRTC is loaded
already, such as torch's, and each build of torch pins those bindings to a version of its own.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from fusetune.core.errors import FusetuneError
from fusetune.system import cuda_packages, driver

_OLDEST_NVRTC = 12060
_FIRST_WITH_A_CACHE = 12090


class Toolchain:
    """`release` counts as the driver does: 13020 for 13.2."""

    def __init__(self, major: int) -> None:
        """Raise OSError if a part is missing."""
        if (headers := cuda_packages.headers(major)) is None:
            raise OSError(f"the headers of CUDA {major} were not found")
        self.headers = str(headers)
        self._nvfatbin = ctypes.CDLL(str(cuda_packages.library("nvfatbin", major)))
        self._nvrtc = ctypes.CDLL(str(cuda_packages.library("nvrtc", major)))
        version = c_int(), c_int()
        _call(self._nvrtc.nvrtcVersion, *map(byref, version))
        self.release = 1000 * version[0].value + 10 * version[1].value
        if self.release < _OLDEST_NVRTC:
            found, needed = map(driver.spelled, (self.release, _OLDEST_NVRTC))
            raise OSError(f"NVRTC {found} is older than {needed}")
        self.options = ["--std=c++17", "--minimal", "--device-as-default-execution-space"]
        # The cache would start the driver in every builder process.
        self.options += ["--no-cache"] * (self.release >= _FIRST_WITH_A_CACHE)
        self.options += ["--ptxas-options=-v", f"-I{headers}"]

    def architectures(self) -> list[str]:
        _call(self._nvrtc.nvrtcGetNumSupportedArchs, byref(count := c_int()))
        _call(self._nvrtc.nvrtcGetSupportedArchs, numbers := (c_int * count.value)())
        return [f"sm_{number}" for number in numbers]

    def compile(self, source: str, architecture: str, *products: str) -> list[bytes]:
        """Return the log, and then the products, which are `CUBIN` or `PTX`."""
        nvrtc, program = self._nvrtc, c_void_p()
        options = [*self.options, f"--gpu-architecture={architecture}"]

        def fetch(what: str) -> bytes:
            return _fetched(nvrtc[f"nvrtcGet{what}Size"], nvrtc[f"nvrtcGet{what}"], program)

        text = source.encode()
        _call(nvrtc.nvrtcCreateProgram, byref(program), text, b"kernels.cu", 0, None, None)
        try:
            if status := nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
                log = fetch("ProgramLog").decode(errors="replace")
                errors = [line for line in log.splitlines() if "error" in line]
                cause = errors[0] if errors else f"status {status}"
                raise RuntimeError(f"NVRTC failed: {cause}\n{log}")
            return [fetch(each) for each in ("ProgramLog", *products)]
        finally:
            nvrtc.nvrtcDestroyProgram(byref(program))

    def fatbin(self, cubin: bytes, cubin_for: str, ptx: bytes, ptx_for: str) -> bytes:
        """The architectures are spelled as `90a`."""
        nvfatbin, handle = self._nvfatbin, c_void_p()

        def entry(code: bytes, architecture: str) -> tuple[Any, ...]:
            return handle, code, c_size_t(len(code)), architecture.encode(), b"kernels"

        # Uncompressed, so that no driver is too old for the compression of a newer nvFatbin.
        _call(nvfatbin.nvFatbinCreate, byref(handle), _strings(["-compress=false"]), c_size_t(1))
        try:
            _call(nvfatbin.nvFatbinAddCubin, *entry(cubin, cubin_for))
            _call(nvfatbin.nvFatbinAddPTX, *entry(ptx, ptx_for), b"")
            return _fetched(nvfatbin.nvFatbinSize, nvfatbin.nvFatbinGet, handle)
        finally:
            nvfatbin.nvFatbinDestroy(byref(handle))


def _call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise RuntimeError(f"{function.__name__} failed with status {status}")


def _strings(words: Sequence[str]) -> Any:
    return (c_char_p * len(words))(*(each.encode() for each in words))


def _fetched(measure: Any, fill: Any, handle: c_void_p) -> bytes:
    _call(measure, handle, byref(size := c_size_t()))
    _call(fill, handle, data := ctypes.create_string_buffer(size.value))
    return data.raw


@cache
def toolchain() -> Toolchain:
    """Return the newest whose code this machine's driver loads, or else any, to cross-build."""
    usable, failures = driver.usable_majors(), []
    for major in sorted(cuda_packages.EXTRAS, key=lambda each: each not in usable):
        try:
            return Toolchain(major)
        except OSError as error:
            failures.append((cuda_packages.EXTRAS[major], error))
    extra, cause = failures[0]
    raise FusetuneError(
        f"building for a GPU needs the extra `{extra}` ({cause}); in fusetune's folder, run "
        f"pip install '.[{extra}]', or use --target cpu"
    ) from cause
