"""Measures random programs for the shipped cost model to learn from, and judges the search.

    study.py programs measure --seeds 0 300     adds trials to programs.jsonl.gz, beside this file
    study.py programs train                     trains the shipped model from that log
    study.py programs search --seeds 1000 1200  compares ways to spend 64 trials

Train again after any change to the estimate of `cpu.program`, or to its features.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import xgboost

from fusetune.backends.cpu.backend import CpuBackend
from fusetune.measure.measurer import Measurer
from fusetune.measure.trials import Candidate
from fusetune.pipeline.options import BuildOptions
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import make_request
from fusetune.pipeline.stages import import_and_fuse
from fusetune.records.index import RecordIndex
from fusetune.records.log import SHIPPED, append_records, read_logs
from fusetune.records.merge import merge
from fusetune.records.record import Record, Timing
from fusetune.schedules.cpu.templates.program import Program
from fusetune.schedules.template import Schedule
from fusetune.search.budget import Budget
from fusetune.search.cost_model import (
    QUIET,
    SETTINGS,
    TREES,
    CostModel,
    Features,
    Floats,
    featurize,
    shipped_model,
)
from fusetune.search.task import Task, make_tasks
from fusetune.search.tuner import Tuner
from fusetune.search.validity import Validator
from models.random_programs import RandomProgram

LOG, MODEL = Path(__file__).with_suffix(".jsonl.gz"), SHIPPED / f"{Program.name}.ubj"
_SHORTEST, _LONGEST = 1e-5, 1e-2
_TRIALS, _FOLDS = 64, 4
_FORGIVEN, _OUTLIER = 0.9, 0.3

Timed = tuple[Features, Floats]
"""Some schedules of one program, and their seconds."""


def _tasks(seeds: Iterable[int], threads: Sequence[int]) -> Iterator[Task]:
    """Give the slowest program of each random model, unless it is too quick or too slow to time."""
    for seed in seeds:
        rng = random.Random(seed)
        backend = CpuBackend(CpuBackend.default_device(rng.choice(threads)), 0)
        model = RandomProgram(seed, int(10 ** rng.uniform(5.5, 7.5))).model
        _, graphs, _ = import_and_fuse(make_request(BuildOptions(model)), backend, Reporter(False))
        own = [t for t in make_tasks(graphs, backend.device) if t.templates[0].name == Program.name]
        times = [float(task.features[0].rows[:, 0].min()) for task in own]
        if own and _SHORTEST < max(times) < _LONGEST:
            yield own[int(np.argmax(times))]


def _measured(measurer: Measurer, task: Task, schedules: Iterable[Schedule]) -> list[Record]:
    candidates = [Candidate(task.function, each) for each in {s.key: s for s in schedules}.values()]
    records = []
    for trial in measurer.measure(candidates):
        if not isinstance(trial.outcome, Timing):
            print(f"{task.name} failed at {dict(trial.candidate.schedule.knobs)}: {trial.detail}")
        if trial.outcome is not None:
            about = task.workload, task.device, Program.name, Program.revision
            records.append(Record(*about, trial.candidate.schedule.knobs, trial.outcome))
    return records


def _drawn(task: Task, rng: random.Random, count: int, steps: int) -> list[Schedule]:
    ((template, space),) = task.open_spaces
    return [Schedule(template, space.draw(rng, rng.randint(1, steps))) for _ in range(count)]


def _plausible(task: Task, schedules: Iterable[Schedule], within: float) -> list[Schedule]:
    best = task.features[0].rows[:, 0].min()
    return [s for s in schedules if s.template.estimate(s.knobs).seconds < within * best]


def measure(seeds: range) -> None:
    """A model needs the favourites, and also what the estimate may have misjudged."""
    with Measurer() as measurer, tempfile.TemporaryDirectory() as folder:
        log, rng = Path(folder, "new.jsonl"), random.Random(seeds.start)
        for task in _tasks(seeds, [1, 1, 2]):
            pool = _plausible(task, task.schedules, 3)
            others = _plausible(task, _drawn(task, rng, 40, 30), 2.5)[:9]
            own = [pool[0], *rng.sample(pool, min(len(pool), 7)), *others]
            append_records(log, _measured(measurer, task, own))
        print(f"{merge([log], LOG)} records")


def _fitted(groups: Sequence[Timed]) -> xgboost.Booster:
    """Most of an error that all of a program's schedules share is forgiven, as it ranks none."""
    rows = np.concatenate([table.rows for table, _ in groups])
    errors = np.log(np.concatenate([seconds for _, seconds in groups]) / rows[:, 0])
    owners = np.repeat(range(len(groups)), [len(seconds) for _, seconds in groups])

    def slopes(predicted: Floats, _: object) -> tuple[Floats, Floats]:
        shared = np.bincount(owners, predicted - errors) / np.bincount(owners)
        own = predicted - errors - _FORGIVEN * shared[owners]
        return np.clip(own, -_OUTLIER, _OUTLIER), np.ones_like(own)

    settings = SETTINGS | QUIET | {"colsample_bynode": 0.3, "base_score": float(np.median(errors))}
    return xgboost.train(settings, xgboost.DMatrix(rows, errors), TREES, obj=slopes)


def _timed_programs() -> list[Timed]:
    validator, groups = Validator(), defaultdict[object, list[tuple[Schedule, float]]](list)
    for record in read_logs([LOG]):
        if isinstance(record.outcome, Timing) and (schedule := validator.schedule(record)):
            groups[record.workload, record.device].append((schedule, record.outcome.seconds))
    return [
        (featurize([schedule for schedule, _ in own]), np.array([seconds for _, seconds in own]))
        for own in groups.values()
    ]


def train() -> None:
    """Also judge such a model on programs that it was not trained on."""
    groups, regrets = _timed_programs(), defaultdict[str, list[float]](list)
    for fold in range(_FOLDS):
        models = {"the estimate": CostModel(None), "XGBoost": CostModel(None)}
        seen = [each for number, each in enumerate(groups) if number % _FOLDS != fold]
        models["XGBoost"].adopt(Program.name, _fitted(seen))
        for (name, model), (table, seconds) in product(models.items(), groups[fold::_FOLDS]):
            regrets[name].append(seconds[model.predict([table]).argmin()] / seconds.min())
    for name, own in regrets.items():
        print(f"the favourite of {name} takes {geometric_mean(own):.3f} times the best's time")
    _fitted(groups).save_model(MODEL)


def _searched(measurer: Measurer, task: Task) -> list[Record]:
    records, model = list[Record](), CostModel(task.device, (), shipped_model())
    budget = Budget(np.inf, _TRIALS)
    Tuner([task], RecordIndex(), model, measurer, budget, 0, records.append, lambda _: None).run()
    return records


def search(seeds: range, many: int, count: int) -> None:
    """Each way's winner is timed again, beside the best of the estimate's `many` favourites.

    Programs with fewer schedules than that are passed over.
    """
    shares: dict[str, list[float]] = defaultdict(list)
    with Measurer() as measurer:
        for task in _tasks(seeds, [1]):
            rng = random.Random(0)
            near = _drawn(task, rng, 4 * many, 60)
            ranked = sorted(
                [*task.schedules, *near], key=lambda s: s.template.estimate(s.knobs).seconds
            )
            ranked = list({each.key: each for each in ranked}.values())
            if len(ranked) < many:
                continue
            favourite = int(shipped_model().predict(task.features).argmin())
            ways = {
                "no trial, by the estimate": _measured(measurer, task, ranked[:1]),
                "no trial, by XGBoost": _measured(measurer, task, [task.schedules[favourite]]),
                "random draws": _measured(measurer, task, _drawn(task, rng, _TRIALS, 200)),
                "the estimate's favourites": _measured(measurer, task, ranked[:_TRIALS]),
                "the search": _searched(measurer, task),
                "many more": _measured(measurer, task, ranked[:many]),
            }
            winners = [task.best(RecordIndex(each))[0][0] for each in ways.values()]
            trials = measurer.confirm([Candidate(task.function, each) for each in winners])
            seconds = [getattr(each.outcome, "seconds", np.inf) for each in trials]
            for name, own in zip(ways, seconds, strict=True):
                shares[name].append(min(seconds) / own)
            own_shares = " ".join(f"{each[-1]:.2f}" for each in shares.values())
            print(f"{task.name}: {own_shares}", flush=True)
            if len(shares["the search"]) == count:
                break
    for name, found in shares.items():
        print(f"{name:28}{geometric_mean(found):.3f} of the best speed, on {len(found)} programs")


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", choices=["measure", "train", "search"])
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 300], metavar=("FIRST", "END"))
    parser.add_argument("--many", type=int, default=2000, help="trials that stand for the best")
    parser.add_argument("--count", type=int, default=10, help="of programs to search")
    options = parser.parse_args()
    if options.job == "train":
        train()
    elif options.job == "measure":
        measure(range(*options.seeds))
    else:
        search(range(*options.seeds), options.many, options.count)
