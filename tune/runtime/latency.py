"""Timing whole calls of a module."""

import statistics
import time
from collections.abc import Mapping

from fusetune.core.arrays import Array
from fusetune.runtime.module import Module
from fusetune.runtime.rehearsal import Rehearsal

_MOST_CALLS = 100


def median_latency_ms(module: Module, inputs: Mapping[str, Array], seconds: float = 0.5) -> float:
    """Time calls from NumPy to NumPy for about `seconds` at most, after one to warm up.

    With state, each is a first call.
    """
    rehearsal = Rehearsal(module)
    rehearsal.first_call(inputs)()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or (time.perf_counter() < deadline and len(times) < _MOST_CALLS):
        call = rehearsal.first_call(inputs)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
