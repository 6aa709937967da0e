"""Runs fusetune's search over a space whose times were recorded, beside random search.

    python scripts/study.py replay SPACE.csv.gz --trials 100 --seeds 20 [--prior OTHER.csv.gz]...

A file has a column for each knob, and then `time_ms`, which is empty for a failure. A prior is the
same kernel on another device. The search sees only the times that it asks for.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import GPU_ARCHITECTURES, Gpu
from fusetune.core.operand import Operand
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import FusedFunction
from fusetune.measure.trials import Candidate, Trial
from fusetune.records.index import RecordIndex, ScheduleKey
from fusetune.records.record import Failure, Record, Timing
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.search.budget import Budget
from fusetune.search.cost_model import CostModel
from fusetune.search.task import Task
from fusetune.search.tuner import Tuner

Times = Mapping[ScheduleKey, float]
"""Seconds, which are infinite for a failure."""

_NAME = "recorded"
_WORKLOAD = Workload(families.Unknown(_NAME, {}), (), (Operand("float32", 1, View.dense([1])),))


class Replay:
    """Answers the search from a table, in the batches that it gets on a small machine."""

    batch_size = 4

    def __init__(self, times: Times) -> None:
        self._times = times
        self.asked: list[float] = []

    def measure(self, candidates: Sequence[Candidate], deadline: float) -> Iterator[Trial]:
        for candidate in candidates:
            self.asked.append(seconds := self._times[candidate.schedule.key])
            yield Trial(candidate, _outcome(seconds))

    def confirm(self, finalists: Sequence[Candidate], deadline: float) -> list[Trial]:
        """A recorded time has no noise to take out."""
        return []


def _outcome(seconds: float) -> Timing | Failure:
    return (
        Timing(seconds, 0, 1, method=Gpu.timing_method) if seconds < math.inf else Failure("build")
    )


def search(task: Task, times: Times, model: CostModel, trials: int, seed: int) -> list[float]:
    """Return the times that the search asked for, in order."""
    replay, budget = Replay(times), Budget(math.inf, trials)
    Tuner([task], RecordIndex(), model, replay, budget, seed, lambda _: None, lambda _: None).run()
    return replay.asked


def read_space(path: Path) -> Times:
    try:
        data = path.read_bytes()
        text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
        times = {}
        for row in csv.DictReader(text.splitlines()):
            seconds = float(row.pop("time_ms").strip() or "inf") / 1e3
            times[_NAME, tuple(sorted((knob, int(value)) for knob, value in row.items()))] = seconds
        if not 0 < min(times.values()) < math.inf:
            raise ValueError("it needs times above 0")
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f"error: {path} is not a table of whole-number knobs and time_ms: {error!r}")
    return times


def _template(times: Times) -> type[Template[Any]]:
    """Return a template that knows which configurations there are, and nothing of their times."""
    points = [dict(knobs) for _, knobs in times]

    class Listed(Space):
        def __iter__(self) -> Iterator[Knobs]:
            return iter(points)

        def __contains__(self, knobs: Knobs) -> bool:
            return (_NAME, tuple(sorted(knobs.items()))) in times

    class Recorded(Template[Gpu]):
        name, revision, computes = _NAME, 1, (families.Unknown,)

        def define_space(self) -> Space:
            return Listed({knob: sorted({each[knob] for each in points}) for knob in points[0]})

        def estimate(self, knobs: Knobs) -> Estimate:
            return Estimate(1.0, {})

        def launches(self, knobs: Knobs) -> list[Launch]:
            return []

        def emit(self, knobs: Knobs) -> PrimFunc:
            raise TypeError("a recorded space has no code")

    return Recorded


def _device(number: int) -> Gpu:
    return replace(next(iter(GPU_ARCHITECTURES.values())), model=f"device {number}")


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("space", type=Path, metavar="SPACE.csv.gz")
    add("--trials", type=int, default=100, metavar="N", help="default: 100")
    add("--seeds", type=int, default=20, metavar="K", help="default: 20")
    add(
        "--prior", type=Path, action="append", default=[], metavar="OTHER.csv.gz", help="repeatable"
    )
    add("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args()
    if min(options.trials, options.seeds) < 1:
        parser.error("--trials and --seeds must be at least 1")

    times = read_space(options.space)
    kind, device, priors = _template(times), _device(0), []
    for number, path in enumerate(options.prior, start=1):
        shared = [(key, seconds) for key, seconds in read_space(path).items() if key in times]
        if not shared:
            sys.exit(f"error: {path} has no configuration in common with {options.space}")
        other = _device(number)
        priors += [
            Record(_WORKLOAD, other, _NAME, 1, dict(key[1]), _outcome(s)) for key, s in shared
        ]
    task = Task(_NAME, FusedFunction(_WORKLOAD, ()), device, (kind(_WORKLOAD, device),), 1)
    base, everything = CostModel(device, priors, kinds=[kind]), np.array(list(times.values()))

    ours, random = [], []
    for seed in range(options.seeds):
        model = CostModel(device, base=base, kinds=[kind])
        ours.append(everything.min() / min(search(task, times, model, options.trials, seed)))
        drawn = np.random.default_rng(seed).permutation(everything)[: options.trials]
        random.append(everything.min() / drawn.min())
    result = {
        "trials": options.trials,
        "seeds": options.seeds,
        "fraction_of_best": float(np.mean(ours)),
        "random_fraction_of_best": float(np.mean(random)),
    }
    print(
        json.dumps(result) if options.json else "\n".join(f"{k} {v:.4g}" for k, v in result.items())
    )
