"""Measures what this processor can do, with loops that reach its limits."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tvm_ffi

from fusetune.backends.backend import Backend
from fusetune.core.arrays import aligned_empty
from fusetune.core.device import Cpu, Rates
from fusetune.runtime.threads import use_threads
from fusetune.schedules.cpu import loops
from fusetune.system.cache import cached_code
from fusetune.tir.statements import define, parallel, parameter, registers, serial, unrolled

_STEPS, _CHAINS, _TURNS = 5_000_000, 12, 5
_MOST_BYTES, _STREAMS, _AHEAD = 1 << 28, 4, 256

Loop = tuple[Callable[[], object], int]
"""A call, and its operations or bytes."""


def measured_rates(backend: Backend[Cpu], weight_bytes: float) -> Rates:
    """Weights come from whichever memory holds `weight_bytes` from one call to the next.

    The rates are kept, so a busy moment must not lower them. Threads would then wait for each
    other, but one thread's own processor time stays the same.
    """
    device, one = backend.device, type(backend)(replace(backend.device, threads=1), backend.index)

    def rate(on: Backend[Cpu], loop: Callable[..., Loop], *size: int) -> float:
        def best_turn() -> bytes:
            own = loop(on, *size)
            clock = time.thread_time if on.device.threads == 1 else time.perf_counter
            return b"%r" % max(1e9 * billions_a_second(*own, 0.02, clock) for _ in range(_TURNS))

        return float(cached_code(best_turn, "rate", loop.__name__, size, on.device))

    near = device.l2_bytes // 2
    far = int(min(max(weight_bytes, device.threads * near), _MOST_BYTES)) // near * near
    flops, cache = rate(one, peak_loop), rate(one, reading_loop, near)
    memory = max(rate(each, reading_loop, far) for each in (one, backend))
    return Rates(device.threads * flops, memory, device.threads * cache)


def peak_loop(backend: Backend[Cpu]) -> Loop:
    """It only multiplies and adds float32, in registers.

    Each chain is copied alone. An access to all at once would keep them out of the registers.
    """
    lanes, threads = backend.device.lanes, backend.device.threads
    size = _CHAINS * lanes

    def body() -> None:
        data = parameter(threads * size)
        with parallel(threads) as (thread,):
            sums, factor = registers(size), loops.keep(loops.load(data, thread * size, lanes))
            with unrolled(_CHAINS) as chain:
                first = loops.load(data, thread * size + chain * lanes, lanes)
                loops.store(sums, chain * lanes, first, lanes)
            with serial(_STEPS), unrolled(_CHAINS) as chain:
                total = loops.load(sums, chain * lanes, lanes) * factor + factor
                loops.store(sums, chain * lanes, total, lanes)
            with unrolled(_CHAINS) as chain:
                last = loops.load(sums, chain * lanes, lanes)
                loops.store(data, thread * size + chain * lanes, last * 0.125 + 0.25, lanes)

    return _call(backend, body, threads * size), 2 * threads * size * _STEPS


def reading_loop(backend: Backend[Cpu], nbytes: int = _MOST_BYTES) -> Loop:
    """Each thread sums its share in a few streams, and asks ahead for what no cache would hold."""
    threads, size, passes = backend.device.threads, nbytes // 4, max(1, _MOST_BYTES // nbytes)
    length = size // threads // _STREAMS // loops.LINE * loops.LINE

    def body() -> None:
        data = parameter(size)
        with parallel(threads) as (thread,), serial(passes):
            sums, first = loops.filled(0.0, loops.LINE), thread * _STREAMS * length
            with serial(length // loops.LINE) as line:
                places = [first + n * length + line * loops.LINE for n in range(_STREAMS)]
                for each in places if passes == 1 else ():
                    loops.prefetch(data, each + _AHEAD, once=True)
                new = sum(loops.load(data, each, loops.LINE) for each in places)
                loops.store(sums, 0, loops.load(sums, 0, loops.LINE) + new, loops.LINE)
            loops.store(data, first, loops.load(sums, 0, loops.LINE) * 1e-9, loops.LINE)

    return _call(backend, body, size), 4 * length * _STREAMS * threads * passes


def _call(backend: Backend[Cpu], body: Callable[[], None], size: int) -> Callable[[], Any]:
    use_threads(backend.device.threads)
    data = aligned_empty([size], np.float32)
    data.fill(0.25)
    return partial(backend.compile_function(define(body))["kernel"], tvm_ffi.from_dlpack(data))


def billions_a_second(
    call: Callable[[], object],
    count: int,
    seconds: float = 0.1,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    start, calls = clock(), 0
    while (elapsed := clock() - start) < seconds:
        call()
        calls += 1
    return calls * count / elapsed / 1e9
