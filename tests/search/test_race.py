"""The race that ends a search, on made-up times, and what `build` makes of its records."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import tasks_of
from torch import nn

import fusetune
from fusetune.cli.main import main
from fusetune.measure.race import Race
from fusetune.pipeline import search_race, stages, tournament
from fusetune.records.index import RecordIndex
from fusetune.records.record import IN_MODEL, Failure, Record, Timing
from fusetune.search.choose import choose


def test_luck_seldom_wins_and_a_real_gain_mostly_does():
    rng = np.random.default_rng(0)

    def share_won(ratio):
        noise = np.exp(0.1 * rng.standard_t(3, (500, 41)))
        return np.mean([Race.judge(ratio * each).is_won for each in noise])

    assert share_won(1) < 0.04 and share_won(0.9) > 0.95


def schedules(module):
    return [(each.template, each.knobs) for each in module.kernels]


@pytest.mark.parametrize(("whole", "kept"), [(0.95, [1, 0]), (1.01, [0, 0])])
def test_only_what_wins_in_the_model_stays_and_build_agrees(whole, kept, monkeypatch):
    """The search offers another schedule for each of two kernels. Only the first is faster."""
    network, x = nn.Sequential(nn.Linear(40, 64), nn.Linear(64, 24)).eval(), torch.randn(30, 40)
    offered = []

    def search(request, setting, tasks, *_):
        for start in choose(tasks, setting.index, shipped=True):
            new = next(s for s in start.task.schedules if s.key != start.schedule.key)
            own = start.task.workload, start.task.device, new.template.name, new.template.revision
            record = Record(*own, new.knobs, Timing(1e-9, 0, 9, confirmed=True))
            setting.index.add(record)
            stages.append_records(setting.log, [record])
            offered.append([(each.template.name, each.knobs) for each in (start.schedule, new)])
        return stages.SearchResult()

    measure = search_race.Racer._times

    def times(self, *drafts):
        real = measure(self, *drafts)
        assert all(each.shape[1] == 2 and each.min() > 0 for each in real.values())
        return {
            work: np.tile([1e-3, t], (9, 1)) for work, t in zip(real, (8e-4, 2e-3), strict=True)
        }

    monkeypatch.setattr(stages, "_search", search)
    monkeypatch.setattr(search_race.Racer, "_times", times)
    monkeypatch.setattr(tournament, "race_modules", lambda *_: Race(whole, False))
    module = fusetune.tune(network, x, threads=1, log="log.jsonl")
    assert schedules(module) == [pair[side] for pair, side in zip(offered, kept, strict=True)]
    assert [k.time_ms for k in module.kernels] == pytest.approx([1e-6 if kept[0] else 1, 1])
    assert main(["records", "best", "log.jsonl", "-o", "best.jsonl"]) == 0
    assert schedules(fusetune.build(network, x, threads=1, log="best.jsonl")) == schedules(module)
    methods = [
        json.loads(line)["outcome"].get("method")
        for line in Path("log.jsonl").read_text().splitlines()
    ]
    assert methods == [None, None, IN_MODEL, IN_MODEL]


def test_a_verdict_holds_until_a_later_and_faster_trial_or_a_fault():
    (task,) = tasks_of(nn.Linear(40, 64).eval(), torch.randn(30, 40))
    a, b = task.schedules[:2]

    def record(schedule, outcome, day):
        own = task.workload, task.device, schedule.template.name, schedule.template.revision
        return Record(*own, schedule.knobs, outcome, date=f"2026-01-0{day}T00:00:00Z")

    def winner(*more):
        records = [
            record(b, Timing(1, 0, 9), 1),
            record(a, Timing(2, 0, 9, True, IN_MODEL), 2),
            *more,
        ]
        (first,), (second,) = (task.best(RecordIndex(each)) for each in (records, records[::-1]))
        assert first[0].key == second[0].key
        return first[0].key

    assert winner() == a.key
    assert winner(record(b, Timing(1, 0, 9), 3)) == b.key
    assert winner(record(b, Timing(3, 0, 9, confirmed=True), 3)) == a.key
    assert winner(record(a, Failure("wrong"), 1)) == b.key


def test_larger_weights_must_pay_for_themselves():
    (task,) = tasks_of(nn.Conv2d(256, 256, 3, padding=1).eval(), torch.randn(1, 256, 14, 14))
    direct = next(each for each in task.schedules if not each.charge)
    large = max(task.schedules, key=lambda each: each.charge)
    weights = np.zeros(task.workload.operands[1].size, np.float32)
    added = large.template.pack(large.knobs, 1, weights).nbytes - weights.nbytes
    assert large.template.added_bytes(large.knobs) == pytest.approx(added, rel=0.15)

    def winner(seconds):
        timings = Timing(3e-3, 0, 9), replace(Timing(seconds, 0, 9), added_bytes=added)
        records = (
            Record(
                task.workload, task.device, s.template.name, s.template.revision, s.knobs, timing
            )
            for s, timing in zip((direct, large), timings, strict=True)
        )
        stored = (Record.from_json(each.to_json()) for each in records)
        return task.best(RecordIndex(stored))[0][0].key

    assert (winner(2.9e-3), winner(1e-3)) == (direct.key, large.key)
