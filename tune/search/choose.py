"""The schedule that each task is built with. Tuning and building from records share this."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice

import numpy as np

from fusetune.core.errors import FusetuneError
from fusetune.records.index import RecordIndex, ScheduleKey
from fusetune.records.log import shipped_records
from fusetune.records.record import Failure, Timing
from fusetune.schedules.template import Schedule
from fusetune.search.cost_model import CostModel, Floats, featurize, shipped_model
from fusetune.search.task import Task
from fusetune.search.transfer import Donors

_MOST_GUESSES = 32
"""If as many all spill, the first will have to do."""
_LOYALTY = 0.02
"""A transferred schedule moves a knob by a doubling only for this share of its predicted time."""


@dataclass(frozen=True)
class Choice:
    """`origin` is `measured`, `transferred` or `predicted`. Only the first has a real time."""

    task: Task
    schedule: Schedule
    origin: str
    seconds: float


def make_model(tasks: Sequence[Task], index: RecordIndex, shipped: bool) -> CostModel:
    records = (record for group in index.groups.values() for record in group)
    return CostModel(
        tasks[0].device if tasks else None, records, shipped_model() if shipped else None
    )


def choose(
    tasks: Sequence[Task],
    index: RecordIndex,
    spills: Callable[[Schedule, str], bool] = lambda schedule, name: False,
    *,
    shipped: bool = False,
    model: CostModel | None = None,
) -> list[Choice]:
    """Take the best record; else the valid schedule nearest to the most similar one; else the
    prediction. `spills` weeds out what was never measured. `model` has learnt all of `index`.
    Tasks that are kin get schedules of one packing.
    """
    chooser = _Chooser(index, spills, shipped, lambda: model or make_model(tasks, index, shipped))
    choices = {task: chooser.best(task) for task in tasks}
    for kin in dict.fromkeys(task.kin for task in tasks if task.kin is not None):
        own = [choice for task, choice in choices.items() if task.kin == kin]
        choices |= {each.task: each for each in chooser.packed_alike(own)}
    return list(choices.values())


class _Chooser:
    def __init__(
        self,
        index: RecordIndex,
        spills: Callable[[Schedule, str], bool],
        shipped: bool,
        make: Callable[[], CostModel],
    ) -> None:
        self._index, self._spills, self._shipped, self._make = index, spills, shipped, make
        self._predicted = cache(lambda task: self._model.predict(task.features))

    @cached_property
    def _model(self) -> CostModel:
        model = self._make()
        model.catch_up()
        return model

    @cached_property
    def _donors(self) -> Donors:
        return Donors(self._index, shipped_records() if self._shipped else ())

    def best(self, task: Task) -> Choice:
        if choice := self._best(task, lambda schedule: True):
            return choice
        raise FusetuneError(
            f"every schedule of the kernel {task.name} failed its trial, so none can be trusted; "
            "please report it"
        )

    def packed_alike(self, free: Sequence[Choice]) -> Sequence[Choice]:
        """Take the packing under which the tasks lose least, each as a share of its own time."""
        if len(favourites := dict.fromkeys(each.schedule.packing for each in free)) == 1:
            return free

        def under(packing: Hashable) -> list[Choice]:
            found = (self._best(c.task, lambda each: each.packing == packing) for c in free)
            return [each for each in found if each]

        others = dict.fromkeys(schedule.packing for schedule in free[0].task.schedules)
        for packings in (favourites, others):
            if complete := [each for each in map(under, packings) if len(each) == len(free)]:
                return min(complete, key=lambda own: sum(map(self._slowdown, own, free)))
        return free

    def _slowdown(self, choice: Choice, best: Choice) -> float:
        """A prediction is held only against another, and never beats what was measured."""
        if (choice.origin == "measured") == (best.origin == "measured"):
            return (choice.seconds + choice.schedule.charge) / (best.seconds + best.schedule.charge)
        return max(1, choice.seconds / self._prediction(best.schedule)) * (1 + _LOYALTY)

    def _prediction(self, schedule: Schedule) -> float:
        return float(self._model.predict([featurize([schedule])])[0])

    def _best(self, task: Task, is_wanted: Callable[[Schedule], bool]) -> Choice | None:
        for schedule, standing in task.best(self._index, None):
            if is_wanted(schedule):
                return Choice(task, schedule, "measured", standing.seconds)
        wanted = (each for each in self._guesses(task) if is_wanted(each.schedule))
        first = None
        for each in islice(_trusted(wanted, task.outcomes(self._index)), _MOST_GUESSES):
            if not self._spills(each.schedule, task.name):
                return each
            first = first or each
        return first

    def _guesses(self, task: Task) -> Iterator[Choice]:
        donor = self._donors.nearest(task)
        if donor and donor.is_twin and (same := task.schedule(donor.key)):
            yield Choice(task, same, "transferred", self._prediction(same))
        spaces = task.open_spaces if donor else ()
        adapted = ((each, space.nearest(dict(donor.key[1]))) for each, space in spaces if donor)
        pool = task.widened(Schedule(template, knobs) for template, knobs in adapted if knobs)
        predicted = self._predicted(pool)
        costs = np.log(predicted + pool.charges) + (
            _LOYALTY * _knob_distances(pool, donor.key) if donor else 0
        )
        for position in np.argsort(costs, kind="stable"):
            schedule = pool.schedules[position]
            is_donors = donor and schedule.template.name == donor.key[0]
            origin = "transferred" if is_donors else "predicted"
            yield Choice(task, schedule, origin, float(predicted[position]))


def _trusted(
    guesses: Iterable[Choice], outcomes: Mapping[ScheduleKey, Sequence[Timing | Failure]]
) -> Iterator[Choice]:
    """Leave out what has failed. A spill only makes a schedule slow. One that timed out may hang,
    but the machine may only have been busy, so it is given if there is no other.
    """
    timed_out, has_others = [], False
    for each in guesses:
        history = outcomes.get(each.schedule.key, ())
        failures = {e.failure for e in history if isinstance(e, Failure)} - {"spill"}
        if not failures:
            has_others = True
            yield each
        elif failures == {"timeout"}:
            timed_out.append(each)
    yield from () if has_others else timed_out


def _knob_distances(task: Task, key: ScheduleKey) -> Floats:
    """Count doublings. Another template's schedules are as far as a typical one of this one."""
    is_same = np.array([each.template.name == key[0] for each in task.schedules])
    wanted = np.array([max(dict(key[1]).get(name, np.nan), 0) for name in task.knob_names], float)
    distances = np.nansum(np.abs(np.log2((task.knob_table[:, 1:] + 1) / (wanted + 1))), axis=1)
    return np.asarray(np.where(is_same, distances, np.median(distances[is_same])))
