"""Running a module on the CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
import tvm_ffi

from fusetune.core.arrays import Array, aligned_empty, is_aligned, stored_dtype
from fusetune.core.manifest import TensorSpec, Variant
from fusetune.runtime.forks import fork_barrier
from fusetune.runtime.inputs import checked, host_array
from fusetune.runtime.library import open_library, start_machine
from fusetune.runtime.threads import use_threads

_LARGEST_COPIED_BYTES = 1 << 15
"""Up to here, copying an input is quicker than lending it to TVM."""

_loading = fork_barrier()


class _Slot:
    """Passes one input on, through a buffer of its own where a kernel cannot read it in place."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec

    @cached_property
    def _buffer(self) -> tuple[Array, Any]:
        array = aligned_empty(self._spec.shape, stored_dtype(self._spec.dtype))
        return array, tvm_ffi.from_dlpack(array)

    def tensor(self, value: Any) -> Any:
        array = host_array(self._spec, value)
        if array.nbytes > _LARGEST_COPIED_BYTES and is_aligned(array):
            return tvm_ffi.from_dlpack(array)
        buffer, tensor = self._buffer
        buffer[...] = array
        return tensor


class CpuExecutor(threading.local):
    """Each calling thread gets a machine and buffers of its own. They share the weights."""

    def __init__(self, library: Any, variants: Sequence[Variant], threads: int) -> None:
        self._threads, self._barrier = threads, fork_barrier()
        self._variants = variants
        with self._barrier:
            self._machine = start_machine(library, (tvm_ffi.DLDeviceType.kDLCPU, 0))
            self._entries = [
                (self._machine[each.function], list(map(_Slot, each.inputs))) for each in variants
            ]

    def synchronize(self) -> None:
        """A CPU's kernel has ended when its call returns."""

    def instrument(self, hook: Callable[[str], None]) -> None:
        def observe(_function: Any, name: str, *_: Any) -> int:
            hook(name)
            return 0

        self._machine["set_instrument"](observe)

    def run(self, number: int, values: Sequence[Any]) -> list[Any]:
        function, slots = self._entries[number]
        with self._barrier:
            use_threads(self._threads)
            # Unpacking an iterator would leave a spare tuple with Python on each of 2,000 calls.
            tensors = list(map(_Slot.tensor, slots, values))
            results = function(*tensors)
            return checked(self._variants[number], list(map(np.from_dlpack, results)))


def start_executor(file: BinaryIO, variants: Sequence[Variant], threads: int) -> CpuExecutor:
    with _loading:
        library = open_library(file)
    return CpuExecutor(library, variants, threads)
