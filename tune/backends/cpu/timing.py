"""Times kernels on the CPU, with their data where it would be inside a model."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from fusetune.core.arrays import ALIGNMENT, Array, aligned_empty
from fusetune.core.device import Cpu
from fusetune.runtime.threads import use_threads

_TURN_SECONDS = 0.004
_SMALLEST_COLD_BYTES = 1 << 14


class _ColdMemory:
    """Stand-ins for weights, cut in rotation from a pool that no core's share of a cache holds.

    In a model, the other layers evict a kernel's weights between its calls. Timed warm, schedules
    with large weights and no prefetching would win the search and lose in the model.
    """

    _POOL_ELEMENTS = 32 << 20
    # Kernels prefetch past the end of their weights, which must not warm the next stand-in.
    _GAP_ELEMENTS = 1 << 18

    def __init__(self) -> None:
        self._pool = aligned_empty([self._POOL_ELEMENTS], np.float32)
        self._pool.fill(0.01)
        self._next = 0

    def serves(self, weights: Array) -> bool:
        fits = _SMALLEST_COLD_BYTES <= weights.nbytes <= self._pool.nbytes // 2
        return fits and weights.dtype in (np.float32, np.int8)

    def take(self, like: Array) -> Array:
        size = -(-like.nbytes // self._pool.itemsize)
        if self._next + size > self._pool.size:
            self._next = 0
        taken = self._pool[self._next : self._next + size]
        self._next += (size + self._GAP_ELEMENTS) // ALIGNMENT * ALIGNMENT
        return taken.view(like.dtype)[: like.size].reshape(like.shape)


_cold_memory = cache(_ColdMemory)


@cache
def _producer() -> Callable[[Any, int], None]:
    """Return a function of (bytes, 0) that rewrites each cache line, a run for each thread.

    In a model, each core has just written its own part of the activations. Timed on data that
    every core has a copy of, schedules that pass it all between the cores would seem free.
    """
    with IRBuilder() as builder, tir.prim_func():
        size = tirx.Var("size", "int64")
        data = tir.arg("data", tir.buffer([size], "uint8", layout=None))
        zero = tir.arg("zero", tirx.Var("zero", "uint8"))
        with tir.parallel(size // ALIGNMENT) as line:
            tir.buffer_store(data, data[line * ALIGNMENT] + zero, [line * ALIGNMENT])
    named = builder.get().with_attr("global_symbol", "produce")
    function: Callable[[Any, int], None] = tirx.build(named, "llvm")["produce"]
    return function


@dataclass(frozen=True)
class CpuKernel:
    function: Callable[..., Any]
    buffers: Sequence[Array]
    constants: Sequence[int]
    """The positions of the buffers that hold weights."""
    threads: int
    method = Cpu.timing_method

    def run(self) -> None:
        use_threads(self.threads)
        self.function(*map(tvm_ffi.from_dlpack, self.buffers))

    def take_turn(self) -> list[float]:
        use_threads(self.threads)
        cold, produce = _cold_memory(), _producer()
        arguments = [tvm_ffi.from_dlpack(buffer) for buffer in self.buffers]
        weights = [i for i in self.constants if cold.serves(self.buffers[i])]
        # The first operand is what the kernel before wrote last.
        activations = [
            tvm_ffi.from_dlpack(buffer.reshape(-1).view(np.uint8))
            for position, buffer in reversed(list(enumerate(self.buffers)))
            if position not in self.constants
        ]
        times: list[float] = []
        deadline = time.perf_counter() + _TURN_SECONDS
        # The first run warms the code and the workspace. It counts only if it is so long that
        # those do not matter.
        while time.perf_counter() < deadline or (len(times) < 4 and sum(times) < 0.05):
            for position in weights:
                arguments[position] = tvm_ffi.from_dlpack(cold.take(self.buffers[position]))
            for activation in activations:
                produce(activation, 0)
            start = time.perf_counter()
            self.function(*arguments)
            times.append(time.perf_counter() - start)
        return times[1:] or times
