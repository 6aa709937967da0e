"""Times every schedule of a few layers, and counts the trials that reach 95% of the best speed.

    python scripts/study.py cpu_spaces --log spaces.jsonl

None of the layers is in the shipped records. What the log has already is not timed again.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fusetune.backends.targets import resolve_device
from fusetune.frontends.inputs import Given, collect_hints
from fusetune.frontends.resolve import import_model
from fusetune.fusion.passes import fuse
from fusetune.measure.measurer import Measurer
from fusetune.measure.trials import Candidate
from fusetune.records.index import RecordIndex, rank
from fusetune.records.log import append_records, read_logs
from fusetune.records.record import Record
from fusetune.search.choose import make_model
from fusetune.search.task import Task, make_tasks
from studies.replay import search

LAYERS = {
    "matmul 100×640×320": (nn.Linear(640, 320), (100, 640)),
    "matmul 12×1210×720": (nn.Linear(1210, 720), (12, 1210)),
    "convolution 5×5, 7², 10→72": (nn.Conv2d(10, 72, 5), (1, 10, 11, 11)),
}
_GOAL, _SEEDS, _AGAIN, _TOGETHER = 0.95, 20, 0.2, 25


def measure_space(task: Task, log: Path) -> RecordIndex:
    """The fastest fifth are timed again, and keep their lower time, since noise only adds."""
    index = RecordIndex(read_logs([log] if log.exists() else []))
    if not (untried := [s for s in task.schedules if s.key not in task.outcomes(index)]):
        return index
    with Measurer() as measurer:
        for again in (False, True):
            best = task.best(index, int(_AGAIN * len(task.schedules)))
            schedules = [schedule for schedule, _ in best] if again else untried
            for start in range(0, len(schedules), _TOGETHER):
                batch = [Candidate(task.function, s) for s in schedules[start : start + _TOGETHER]]
                for trial in measurer.measure(batch):
                    assert trial.outcome is not None
                    kind, knobs = trial.candidate.schedule.template, trial.candidate.schedule.knobs
                    record = Record(
                        task.workload, task.device, kind.name, kind.revision, knobs, trial.outcome
                    )
                    append_records(log, [record])
                    index.add(record)
    return index


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", type=Path, required=True, help="where the times are kept")
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="default: 1")
    options = parser.parse_args()
    print("| layer | schedules | within 5% | random search | fusetune | without shipped records |")
    print("| --- " * 6 + "|")
    for name, (layer, shape) in LAYERS.items():
        (model,) = import_model(layer.eval(), Given(collect_hints(torch.randn(shape))))
        (task,) = make_tasks([fuse(model.module)], resolve_device("cpu", options.threads))
        standings = rank(task.outcomes(measure_space(task, options.log)))
        times = {s.key: np.inf for s in task.schedules} | {s.key: s.seconds for s in standings}
        goal = min(times.values()) / _GOAL
        good = sum(seconds <= goal for seconds in times.values())
        # The mean position of the first good schedule in a random order.
        means = [(len(times) + 1) / (good + 1)]
        for shipped in (True, False):
            counts = []
            for seed in range(_SEEDS):
                asked = search(
                    task, times, make_model([task], RecordIndex(), shipped), len(times), seed
                )
                # A search that stops short counts as one that needed the whole space.
                counts.append(next((n for n, s in enumerate(asked, 1) if s <= goal), len(times)))
            means.append(float(np.mean(counts)))
        print(
            f"| {name} | {len(times)} | {good} | {' | '.join(f'{n:.1f}' for n in means)} |",
            flush=True,
        )
