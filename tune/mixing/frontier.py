"""The plans from the fastest to the exact one, each the fastest for its error.

A layer's own loss does not tell its harm: later layers may cancel all of its result but the noise.
So the model is run with each option alone. The noises are nearly independent, and their squares add
up, as the times do. That makes it a knapsack problem.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusetune.core.arrays import Array
from fusetune.measure.compare import largest_error
from fusetune.mixing.samples import Inputs
from fusetune.mixing.simulation import Simulation
from fusetune.mixing.ways import Plan

_LEAST_ERROR, _RUINED = 1e-15, 1e3
"""No rounding is free of harm, and an error that is not finite counts as the second."""
_MOST_PLANS = 256
_DEVIATIONS = 4
"""Errors have a long tail. A module also rounds each sample otherwise than the simulation did."""


@dataclass(frozen=True, eq=False)
class Option:
    """One way for the sites with these `keys`. That with an empty plan is exact."""

    keys: Sequence[Hashable]
    plan: Plan
    seconds: float


Pick = tuple[Option, ...]
"""An option for each group."""


def plan_of(pick: Pick) -> Plan:
    return {key: way for each in pick for key, way in each.plan.items()}


class Frontier:
    """Each of the `groups` lists its exact option first. An option's harm is the worst that one of
    the `samples` has shown.
    """

    def __init__(
        self, simulation: Simulation, groups: Sequence[Sequence[Option]], samples: Sequence[Inputs]
    ) -> None:
        self._simulation, self._samples = simulation, samples
        self._groups = [[own[0], *(x for x in own if x.seconds < own[0].seconds)] for own in groups]
        self.exact = tuple(own[0] for own in groups)
        self.fastest = tuple(min(own, key=lambda each: each.seconds) for own in self._groups)
        self._expected: dict[int, list[Array]] = {}
        self._errors: dict[tuple[Pick, int], float] = {}
        self._harms: dict[Option, float] = {}
        self._measured: set[tuple[Option, int]] = set()

    def within(self, limit: float, samples: Sequence[Inputs], start: Pick) -> Pick:
        """Return `start` or a slower pick, that is within the limit on each sample.

        A sample that rules one out may suffer from other layers than those seen so far, so that
        pick's options are then measured on it too, and the search is made again.
        """
        if self.worst(start, samples)[0] <= limit:
            return start
        pick, failed = self._bisected(limit, samples, start)
        if self._measure(failed, self.worst(failed, samples)[1]):
            pick = min(pick, self._bisected(limit, samples, start)[0], key=seconds_of)
        return pick

    def _bisected(self, limit: float, samples: Sequence[Inputs], start: Pick) -> tuple[Pick, Pick]:
        """Return a pick that was seen to suffice or is exact, and the one before it."""
        picks = [start, *(x for x in self.picks() if seconds_of(x) > seconds_of(start))]
        order = sorted(samples, key=partial(self._error, start), reverse=True)
        count = bisect_left(
            picks, True, lo=1, key=lambda pick: all(self._error(pick, x) <= limit for x in order)
        )
        return [*picks, self.exact][count], picks[count - 1]

    def harm(self, option: Option) -> float:
        """Return the model's squared error, with that option alone."""
        if option.plan and not self._harms:
            options = (each for own in self._groups for each in own)
            self._measure(options, self.worst(self.fastest, self._samples)[1])
        return self._harms.get(option, 0)

    def predicted(self, pick: Pick) -> float:
        return float(np.sqrt(sum(map(self.harm, pick))))

    def picks(self) -> list[Pick]:
        """Add one group after another, and keep some of the picks that no other beats."""
        numbers, seconds, harms = np.zeros((1, 0), int), np.zeros(1), np.zeros(1)
        for own in self._groups:
            seconds = np.add.outer(seconds, [each.seconds for each in own]).ravel()
            harms = np.add.outer(harms, list(map(self.harm, own))).ravel()
            order = np.lexsort((harms, seconds))
            kept = order[np.diff(np.minimum.accumulate(harms[order]), prepend=np.inf) < 0]
            kept = kept[np.unique(np.linspace(0, len(kept) - 1, _MOST_PLANS).round().astype(int))]
            numbers = np.column_stack([numbers[kept // len(own)], kept % len(own)])
            seconds, harms = seconds[kept], harms[kept]
        return [tuple(map(list.__getitem__, self._groups, row)) for row in numbers.tolist()]

    def _measure(self, options: Iterable[Option], sample: Inputs) -> bool:
        """Tell whether any of them was new on this sample."""
        new = [each for each in options if each.plan and (each, id(sample)) not in self._measured]
        for n, outputs in self._simulation.each_alone(sample, [each.plan for each in new]):
            error = max(self._error_of(outputs, sample), _LEAST_ERROR)
            self._harms[new[n]] = max(self._harms.get(new[n], 0), error**2)
            self._measured.add((new[n], id(sample)))
        return bool(new)

    def worst(self, pick: Pick, samples: Sequence[Inputs]) -> tuple[float, Inputs]:
        sample = max(samples, key=partial(self._error, pick))
        return self._error(pick, sample), sample

    def reach(self) -> float:
        """Return how many times as large as its samples' worst another input's error may be."""
        errors = np.array([self._error(self.fastest, each) for each in self._samples])
        return float(max(1, (errors.mean() + _DEVIATIONS * errors.std()) / (errors.max() or 1)))

    def _error(self, pick: Pick, sample: Inputs) -> float:
        if not (plan := plan_of(pick)):
            return 0
        if (key := (pick, id(sample))) not in self._errors:
            self._errors[key] = self._error_of(self._simulation.outputs(sample, plan), sample)
        return self._errors[key]

    def _error_of(self, outputs: Sequence[Array], sample: Inputs) -> float:
        if id(sample) not in self._expected:
            self._expected[id(sample)] = self._simulation.outputs(sample, {})
        return float(np.fmin(largest_error(outputs, self._expected[id(sample)]), _RUINED))


def seconds_of(pick: Pick) -> float:
    return sum(each.seconds for each in pick)
