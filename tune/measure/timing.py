"""Turns a kernel's runs into one time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusetune.backends.backend import LoadedKernel
from fusetune.records.record import Timing


def time_in_turn(kernels: Sequence[LoadedKernel], turns: int) -> list[Timing]:
    """Give the kernels short turns in rotation, so that a slow spell falls on all of them.

    A kernel's time is the median of its best turn: other work on the machine only adds time.
    """
    samples: list[list[list[float]]] = [[] for _ in kernels]
    for _ in range(turns):
        for kernel, history in zip(kernels, samples, strict=True):
            history.append(kernel.take_turn())
    timings = []
    for kernel, history in zip(kernels, samples, strict=True):
        runs = np.concatenate(history)
        low, middle, high = np.quantile(runs, [0.25, 0.5, 0.75])
        seconds = min(float(np.median(turn)) for turn in history)
        spread = round(float((high - low) / middle), 3)
        timings.append(Timing(float(f"{seconds:.4g}"), spread, len(runs), method=kernel.method))
    return timings
