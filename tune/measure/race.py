"""Times two builds of one model against each other, as a user would call them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetune.backends.backend import Backend
from fusetune.core.arrays import Array
from fusetune.runtime.module import Module
from fusetune.runtime.rehearsal import Rehearsal

ROUNDS, MOST_ROUNDS = 9, 41
TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Race:
    """`ratio` is the rival's time over the holder's."""

    ratio: float
    is_won: bool

    @staticmethod
    def judge(ratios: Sequence[float] | Array, gain: float = 0.02, sureness: float = 2) -> Race:
        """The rival must be ahead by `gain`, and in more rounds than luck would give it: by
        `sureness` standard deviations. With 2, one of fifty equal rivals passes.
        """
        ratio, lost = float(np.median(ratios)), sum(each >= 1 for each in ratios)
        most_lost = (len(ratios) - sureness * len(ratios) ** 0.5) / 2
        return Race(ratio, bool(ratio <= 1 - gain and lost <= most_lost))


def race_modules(
    holder: Module,
    rival: Module,
    inputs: Sequence[Mapping[str, Array]],
    backend: Backend[Any],
    seconds: float = 0,
) -> Race:
    """`inputs` has a set for each variant. The two take turns, and take turns at going first.
    There are more than the usual rounds while the `seconds` last.
    """
    ratios, old, new = list[float](), Rehearsal(holder), Rehearsal(rival)
    deadline = time.monotonic() + seconds
    with backend.resident(inputs) as resident:
        # The first round only warms both up.
        while len(ratios) <= ROUNDS or (len(ratios) <= MOST_ROUNDS and time.monotonic() < deadline):
            order = (old, new) if len(ratios) % 2 else (new, old)
            times = {each: [_turn(each, own) for own in resident] for each in order}
            ratios.append(statistics.geometric_mean(np.divide(times[new], times[old])))
    return Race.judge(ratios[1:])


def _turn(rehearsal: Rehearsal, inputs: Mapping[str, Any]) -> float:
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        call = rehearsal.first_call(inputs)
        start = time.perf_counter()
        call()
        rehearsal.instance.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
