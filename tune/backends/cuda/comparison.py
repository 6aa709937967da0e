"""Compares any number of buffers on a GPU with their copies, by one launch that others can follow.

The host then waits for that launch alone, so the GPU goes on with what was queued behind it.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from functools import cache, partial
from importlib import resources

import numpy as np

from fusetune.backends.cuda.nvrtc import compile_cuda
from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.runtime.cuda_context import in_context, is_capturing
from fusetune.runtime.cuda_retirement import retire
from fusetune.system import driver

_THREADS, _PIECE_BYTES = 256, 1 << 15
_DEVICE_MAP = 2


class _Launch(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("blocks", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("count", ctypes.c_uint),
    )


@cache
def _kernel(index: int) -> c_void_p:
    source = resources.files(__package__).joinpath("comparison.cu").read_text("utf-8")
    image = compile_cuda(source, driver.local_gpu(index).isa).image
    module = driver.handle("cuModuleLoadData", image)
    return driver.handle("cuModuleGetFunction", module, b"compare")


class _Verdict:
    """A word of the host's memory that the kernel writes, and the event after which it has."""

    def __init__(self) -> None:
        memory = driver.handle("cuMemHostAlloc", c_size_t(4), _DEVICE_MAP)
        self.on_gpu = driver.handle("cuMemHostGetDevicePointer_v2", memory, 0)
        self.word = ctypes.c_int.from_address(memory.value or 0)
        self.reached = driver.untimed_event()


_spare_verdicts: dict[int, list[_Verdict]] = defaultdict(list)
"""Each GPU needs as many as there are threads that compare at once."""


class _Table:
    """The kernel's pieces, on the GPU."""

    def __init__(self, index: int, pieces: Array) -> None:
        self.index, self.count, size = index, len(pieces), c_size_t(pieces.nbytes)
        self.memory = driver.handle("cuMemAlloc_v2", size)
        driver.call("cuMemcpyAsync", self.memory, c_void_p(pieces.ctypes.data), size, None)
        driver.call("cuStreamSynchronize", None)

    def try_to_free(self) -> bool:
        driver.call("cuMemFree_v2", self.memory)
        return True


class GpuComparison:
    """`buffers` and their `copies` are addresses, which the caller keeps valid. None is empty."""

    def __init__(
        self, index: int, buffers: Sequence[int], copies: Sequence[int], sizes: Sequence[int]
    ) -> None:
        pieces = [
            (buffer + start, copy + start, min(size - start, _PIECE_BYTES))
            for buffer, copy, size in zip(buffers, copies, sizes, strict=True)
            for start in range(0, size, _PIECE_BYTES)
        ]
        with in_context(index):
            self._kernel, self._table = _kernel(index), _Table(index, np.array(pieces, np.int64))
        weakref.finalize(self, retire, self._table).atexit = False

    def start(self, stream: int) -> Callable[[], bool]:
        """Queue it. Call the result once: it waits, and tells whether any byte differed."""
        table = self._table
        with in_context(table.index):
            if is_capturing(stream):
                raise FusetuneError(
                    "a replay of a CUDA graph cannot check the weights; if they never change, "
                    'compile with options={"freeze": True}'
                )
            try:
                verdict = _spare_verdicts[table.index].pop()
            except IndexError:
                verdict = _Verdict()
            verdict.word.value = 0
            launch = _Launch((table.count, 1, 1), (_THREADS, 1, 1), 0, stream)
            arguments = (c_void_p * 2)(*map(ctypes.addressof, (table.memory, verdict.on_gpu)))
            driver.call("cuLaunchKernelEx", byref(launch), self._kernel, arguments, None)
            driver.call("cuEventRecord", verdict.reached, c_void_p(stream))
        return partial(self._finish, verdict)

    def _finish(self, verdict: _Verdict) -> bool:
        with in_context(self._table.index):
            driver.call("cuEventSynchronize", verdict.reached)
        differs = bool(verdict.word.value)
        _spare_verdicts[self._table.index].append(verdict)
        return differs
