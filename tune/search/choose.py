"""The schedule that each task is built with. Tuning and building from records share this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.core.errors import FusetuneError
from fusetune.records.index import RecordIndex
from fusetune.records.record import Failure
from fusetune.schedules.template import Schedule
from fusetune.search.cost_model import CostModel
from fusetune.search.task import Task


@dataclass(frozen=True)
class Choice:
    """`origin` is `measured`, `transferred` or `predicted`. Only the first has a real time."""

    task: Task
    schedule: Schedule
    origin: str
    seconds: float


def choose(tasks: Sequence[Task], index: RecordIndex) -> list[Choice]:
    """Take the best record, else that of a task with the same skeleton, else the prediction."""
    measured = {}
    for task in tasks:
        if ranking := task.ranking(index):
            schedule, standing = ranking[0]
            measured[task] = Choice(task, schedule, "measured", standing.seconds)
    if len(measured) == len(tasks):
        return list(measured.values())

    model = CostModel(tasks[0].device)
    for record in index.records:
        model.learn(record)
    donors = {task.workload.skeleton(): choice for task, choice in measured.items()}
    return [
        measured.get(task) or _guess(task, donors.get(task.workload.skeleton()), index, model)
        for task in tasks
    ]


def _guess(task: Task, donor: Choice | None, index: RecordIndex, model: CostModel) -> Choice:
    # A time-out may only mean that the machine was busy.
    failed = {
        key
        for key, history in task.outcomes(index).items()
        if any(isinstance(each, Failure) and each.failure != "timeout" for each in history)
    }
    if donor and donor.schedule.key not in failed and (same := task.schedule(donor.schedule.key)):
        return Choice(task, same, "transferred", donor.seconds)
    predicted = model.predict(task.features)
    for position in np.argsort(predicted, kind="stable"):
        if task.schedules[position].key not in failed:
            return Choice(task, task.schedules[position], "predicted", float(predicted[position]))
    raise FusetuneError(
        f"every schedule of the kernel {task.name} failed its trial, so none can be trusted; "
        "please report it"
    )
