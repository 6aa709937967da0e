"""Picks the next schedules to measure."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fusetune.schedules.template import Schedule
from fusetune.search.cost_model import Floats

_JITTER = 0.02
"""Noise on the predictions, so that a batch is not eight spellings of one idea."""
_BOLD_JITTER = 0.1
_OTHER_TEMPLATE_WITHIN = 1.5


def propose(
    schedules: Sequence[Schedule],
    predicted: Floats,
    untried: NDArray[np.bool_],
    best: Schedule | None,
    count: int,
    rng: np.random.Generator,
) -> list[Schedule]:
    """Return up to `count` untried schedules.

    Half are the cost model's favourites. The rest alternate between a change of one knob in the
    best so far, and a bolder guess that tells the model something new. A promising template that
    was never tried goes first.
    """
    untried, scores = untried.copy(), np.log(predicted)
    templates = np.array([schedule.template.name for schedule in schedules])
    everything = np.ones(len(schedules), np.bool_)
    neighbours = np.array([best is not None and _is_neighbour(each, best) for each in schedules])

    pools = [
        (templates == name, 0.0)
        for name in np.unique(templates)
        if untried[templates == name].all()
        and predicted[templates == name].min() <= _OTHER_TEMPLATE_WITHIN * predicted.min()
    ]
    cycle = [
        (everything, _JITTER),
        (neighbours, _JITTER),
        (everything, _JITTER),
        (everything, _BOLD_JITTER),
    ]
    chosen = []
    for pool, jitter in (pools + cycle * count)[:count]:
        allowed = np.flatnonzero(pool & untried if (pool & untried).any() else untried)
        if not allowed.size:
            break
        pick = allowed[np.argmin(scores[allowed] + jitter * rng.standard_normal(allowed.size))]
        untried[pick] = False
        chosen.append(schedules[pick])
    return chosen


def _is_neighbour(schedule: Schedule, best: Schedule) -> bool:
    if schedule.template is not best.template:
        return False
    return sum(value != best.knobs[name] for name, value in schedule.knobs.items()) == 1
