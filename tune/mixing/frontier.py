"""The plans from the fastest to the exact one, each the fastest for its error.

A layer's own loss does not tell its harm: later layers may cancel all of its result but the noise.
So the model is run with each option alone. The noises are nearly independent, and their squares add
up. Each step then gives one group a slower way, that which saves most harm for its time.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from fusetune.core.arrays import Array
from fusetune.measure.compare import largest_error
from fusetune.mixing.samples import Inputs
from fusetune.mixing.simulation import Simulation
from fusetune.mixing.ways import Plan

_RUINED = 1e3
"""An error that is not finite counts as this."""


@dataclass(frozen=True, eq=False)
class Option:
    """One way for the sites with these `keys`. That with an empty plan is exact."""

    keys: Sequence[Hashable]
    plan: Plan
    seconds: float


class Frontier:
    """Each of the `groups` lists its exact option first. Harms are measured on that of the
    `samples` which the fastest plan serves worst.

    A plan is known by the count of the steps that lead to it.
    """

    def __init__(
        self, simulation: Simulation, groups: Sequence[Sequence[Option]], samples: Sequence[Inputs]
    ) -> None:
        self._simulation, self._samples = simulation, samples
        self._exact: dict[int, list[Array]] = {}
        self._errors: dict[tuple[int, int], float] = {}
        faster = ([own[0], *(x for x in own if x.seconds < own[0].seconds)] for own in groups)
        self._groups = [sorted(own, key=lambda each: each.seconds) for own in faster]

    @cached_property
    def harms(self) -> dict[Option, float]:
        """The model's squared error, with each option alone."""
        harms = {each: 0.0 for own in self._groups for each in own}
        if lossy := [each for each in harms if each.plan]:
            worst = max(self._samples, key=partial(self._simulated, 0))
            for n, outputs in self._simulation.each_alone(worst, [x.plan for x in lossy]):
                harms[lossy[n]] = self._error_of(outputs, worst) ** 2
        return harms

    def _error_of(self, outputs: Sequence[Array], sample: Inputs) -> float:
        if id(sample) not in self._exact:
            self._exact[id(sample)] = self._simulation.outputs(sample, {})
        return float(np.fmin(largest_error(outputs, self._exact[id(sample)]), _RUINED))

    def _simulated(self, count: int, sample: Inputs) -> float:
        if (key := (count, id(sample))) not in self._errors:
            outputs = self._simulation.outputs(sample, self.plan(count))
            self._errors[key] = self._error_of(outputs, sample)
        return self._errors[key]

    @cached_property
    def _steps(self) -> list[tuple[int, Option]]:
        rated = []
        for number, own in enumerate(self._groups):
            hull = [own[0]]
            while slower := own[own.index(hull[-1]) + 1 :]:
                hull.append(max(slower, key=lambda each: self._worth(hull[-1], each)))
            rated += [(self._worth(*pair), number, pair[1]) for pair in pairwise(hull)]
        return [(number, each) for _, number, each in sorted(rated, key=lambda step: -step[0])]

    def _worth(self, faster: Option, slower: Option) -> float:
        lost = max(slower.seconds - faster.seconds, np.finfo(np.float32).tiny.item())
        return (self.harms[faster] - self.harms[slower]) / lost

    @property
    def length(self) -> int:
        return len(self._steps)

    def options(self, count: int) -> list[Option]:
        taken = dict(self._steps[:count] if count else ())
        return [taken.get(number, own[0]) for number, own in enumerate(self._groups)]

    def plan(self, count: int) -> Plan:
        return {key: way for each in self.options(count) for key, way in each.plan.items()}

    def error(self, count: int) -> float:
        """Return it as the harms predict it."""
        return float(np.sqrt(sum(self.harms[each] for each in self.options(count))))

    def predicted(self, limit: float) -> int:
        counts = range(self.length)
        return bisect_left(counts, True, key=lambda count: self.error(count) <= limit)

    def within(self, limit: float, samples: Sequence[Inputs], least: int = 0) -> int:
        """Return a count from `least` on, whose plan is within the limit on each sample."""
        worst_first = sorted(samples, key=partial(self._simulated, least), reverse=True)

        def suffices(count: int) -> bool:
            return all(self._simulated(count, each) <= limit for each in worst_first)

        if not self.plan(least) or suffices(least):
            return least
        # Bisection ends at a count that it has seen to suffice, or at the exact plan.
        return bisect_left(range(self.length), True, lo=least + 1, key=suffices)
