"""Loops that reach the machine's limits: of arithmetic, and of reading memory."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import tvm_ffi

from fusetune.backends.registry import backend_for
from fusetune.core.arrays import aligned
from fusetune.runtime.threads import use_threads
from fusetune.schedules.cpu import loops
from fusetune.schedules.statements import define, parameter
from fusetune.system import host

_STEPS, _CHAINS = 5_000_000, 12
_READ_FLOATS, _STREAMS, _AHEAD = 1 << 26, 4, 256

Loop = tuple[Callable[[], object], int]
"""A call, and its operations or bytes."""


def peak_loop(threads: int = 1) -> Loop:
    """It only multiplies and adds float32, in registers."""
    lanes = host.host_device(host.instruction_sets()[0], threads).lanes
    size = _CHAINS * lanes

    def body() -> None:
        data = parameter(threads * size)
        with loops.parallel(threads) as (thread,):
            sums, factor = loops.registers(size), loops.keep(loops.load(data, thread * size, lanes))
            loops.store(sums, 0, loops.load(data, thread * size, size), size)
            with loops.serial(_STEPS), loops.unrolled(_CHAINS) as chain:
                total = loops.load(sums, chain * lanes, lanes) * factor + factor
                loops.store(sums, chain * lanes, total, lanes)
            loops.store(data, thread * size, loops.load(sums, 0, size) * 0.25, size)

    return _call(body, threads * size, threads), 2 * threads * size * _STEPS


def reading_loop(threads: int) -> Loop:
    """Each thread sums its share of 256 MiB, in a few streams that it asks for ahead."""
    length = _READ_FLOATS // threads // _STREAMS // loops.LINE * loops.LINE

    def body() -> None:
        data = parameter(_READ_FLOATS)
        with loops.parallel(threads) as (thread,):
            sums, first = loops.filled(0.0, loops.LINE), thread * _STREAMS * length
            with loops.serial(length // loops.LINE) as line:
                places = [first + n * length + line * loops.LINE for n in range(_STREAMS)]
                for each in places:
                    loops.prefetch(data, each + _AHEAD, once=True)
                new = sum(loops.load(data, each, loops.LINE) for each in places)
                loops.store(sums, 0, loops.load(sums, 0, loops.LINE) + new, loops.LINE)
            loops.store(data, first, loops.load(sums, 0, loops.LINE) * 1e-9, loops.LINE)

    return _call(body, _READ_FLOATS, threads), 4 * length * _STREAMS * threads


def _call(body: Callable[[], None], size: int, threads: int) -> Callable[[], object]:
    use_threads(threads)
    device = host.host_device(host.instruction_sets()[0], threads)
    function = backend_for(device).compile_function(define(body))["kernel"]
    return partial(function, tvm_ffi.from_dlpack(aligned(np.full(size, 0.25, np.float32))))


def billions_a_second(call: Callable[[], object], count: int) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.1:
        call()
        calls += 1
    return calls * count / elapsed / 1e9
