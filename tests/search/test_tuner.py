"""The search on a stand-in measurer, whose times the templates' estimates know nothing of."""

from dataclasses import astuple, replace

import faulty
import numpy as np
import pytest
import torch
from networks import Function, tasks_of
from torch import nn

from fusetune import FusetuneError
from fusetune.core.device import Rates
from fusetune.core.errors import UsageError
from fusetune.measure.trials import Trial
from fusetune.records.index import RecordIndex
from fusetune.records.record import Failure, Record, Timing
from fusetune.search.budget import Budget
from fusetune.search.choose import choose, make_model
from fusetune.search.cost_model import CostModel
from fusetune.search.tuner import Tuner


def true_seconds(schedule):
    knobs = schedule.knobs
    surprise = (1 + 0.1 * abs(knobs["rows"] - 3)) * (1 if knobs["unroll"] == 4 else 1.3)
    return schedule.template.estimate(knobs).seconds * surprise


class Simulated:
    batch_size = 8

    def measure(self, candidates, deadline=None):
        return [Trial(each, Timing(true_seconds(each.schedule), 0, 1)) for each in candidates]

    def confirm(self, finalists, deadline):
        return [
            replace(t, outcome=replace(t.outcome, confirmed=True)) for t in self.measure(finalists)
        ]


def search(tasks, index, trials, rates=None):
    saved = []
    tuner = Tuner(
        tasks,
        index,
        make_model(tasks, index, False),
        Simulated(),
        Budget.parse(None, trials),
        0,
        saved.append,
        id,
        rates,
    )
    tuner.run()
    return [record for record in saved if not record.outcome.confirmed]


@pytest.fixture(scope="module")
def tasks():
    """Two large layers that differ only in their epilogue, and a small one."""
    layers = nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 8)
    return tasks_of(Function(lambda a, b, c, x: c(b(a(x).relu())), *layers), torch.randn(96, 256))


def test_the_search_finds_what_the_estimates_miss(tasks):
    index, best = RecordIndex(), min(map(true_seconds, tasks[0].schedules))
    assert true_seconds(choose(tasks[:1], index)[0].schedule) > 1.25 * best
    search(tasks[:1], index, 64)
    assert true_seconds(choose(tasks[:1], index)[0].schedule) < 1.05 * best


def test_the_cost_model_learns_from_another_workload(tasks):
    model, rng = CostModel(tasks[0].device), np.random.default_rng(0)
    truth = np.log([true_seconds(each) for each in tasks[1].schedules])
    before = np.abs(np.log(model.predict(tasks[1].features)) - truth).mean()
    for each in rng.choice(tasks[0].schedules, 80):
        revision, outcome = each.template.revision, Timing(true_seconds(each), 0, 1)
        model.learn(
            Record(tasks[0].workload, tasks[0].device, "cpu.matmul", revision, each.knobs, outcome)
        )
    assert np.abs(np.log(model.predict(tasks[1].features)) - truth).mean() < before / 4


@pytest.mark.parametrize("pace", [0.1, 10])
def test_a_template_with_no_records_takes_the_scale_of_its_rivals(tasks, pace):
    (task, *_), model = tasks, CostModel(tasks[0].device)
    for each in task.schedules[:20]:
        outcome = Timing(pace * each.template.estimate(each.knobs).seconds, 0, 1)
        revision = each.template.revision
        model.learn(Record(task.workload, task.device, "cpu.matmul", revision, each.knobs, outcome))
    (known,) = task.features
    predicted = model.predict([known, replace(known, template="cpu.another")])
    np.testing.assert_allclose(predicted, pace * np.tile(known.rows[:, 0], 2), 1e-3)


def test_trials_go_to_the_costly_kernel_and_its_twin_gets_the_winner(tasks):
    index = RecordIndex()
    records = search(tasks, index, 60)
    counts = [sum(r.workload == task.workload for r in records) for task in tasks]
    first, twin, _ = choices = choose(tasks, index)
    assert sum(counts) == 60
    assert counts[0] > 2 * counts[2] and counts[1] <= 3
    assert twin.schedule.key == first.schedule.key
    assert {choice.origin for choice in choices} == {"measured"}


def test_a_second_search_repeats_no_trial(tasks):
    index = RecordIndex()
    records = search(tasks, index, 20) + search(tasks, index, 20)
    assert len({(r.workload, str(r.knobs)) for r in records}) == 40


def test_unmeasured_kernels_say_where_their_schedule_came_from(tasks):
    index = RecordIndex()
    search(tasks, index, 1)
    assert [c.origin for c in choose(tasks, index)] == ["measured", "transferred", "transferred"]
    assert {c.origin for c in choose(tasks, RecordIndex())} == {"predicted"}


@pytest.mark.parametrize("failure", ["wrong", "timeout"])
def test_failed_and_invalid_schedules_are_never_chosen(tasks, failure):
    task = tasks[0]
    default, revision = choose([task], RecordIndex())[0].schedule.knobs, task.templates[0].revision
    failed = Record(task.workload, task.device, "cpu.matmul", revision, default, Failure(failure))
    invalid = replace(failed, knobs=default | {"rows": 999}, outcome=Timing(1e-9, 0, 1))
    (choice,) = choose([task], RecordIndex([failed, invalid]))
    assert choice.origin != "measured"
    assert choice.schedule.knobs not in (failed.knobs, invalid.knobs)


def test_a_schedule_that_timed_out_is_chosen_if_there_is_no_other(tasks):
    template = faulty.Sound(tasks[0].workload, tasks[0].device)
    task = replace(tasks[0], templates=(template,))
    late = Record(task.workload, task.device, template.name, 1, template.knobs, Failure("timeout"))
    assert choose([task], RecordIndex([late]))[0].schedule.knobs == template.knobs
    with pytest.raises(FusetuneError, match="none can be trusted"):
        choose([task], RecordIndex([replace(late, outcome=Failure("run"))]))


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("3m", 180), ("1h 30min", 5400), (2.5, 2.5), (None, 120)]
)
def test_budgets_are_read(text, seconds):
    assert Budget.parse(text, None).seconds == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5s", "5ms", "nan"])
def test_a_malformed_budget_is_refused(text):
    with pytest.raises(UsageError, match="90s, 3m"):
        Budget.parse(text, None)


@pytest.mark.parametrize("change", ["shape", "threads", "revision"])
def test_a_record_of_something_else_gives_the_nearest_valid_schedule(tasks, change):
    (task,) = tasks_of(nn.Linear(256, 256).eval(), torch.randn(96, 256))
    donor = replace(task, device=replace(task.device, threads=7)) if change == "threads" else task
    if change == "shape":
        (donor,) = tasks_of(nn.Linear(256, 256).eval(), torch.randn(960, 256))
    default = choose([task], RecordIndex())[0].schedule.knobs
    knobs = default | {"unroll": 4, "blocks": 224}
    revision = task.templates[0].revision + (change == "revision")
    record = Record(donor.workload, donor.device, "cpu.matmul", revision, knobs, Timing(1, 0, 1))
    (choice,) = choose([task], RecordIndex([record]))
    assert choice.origin == "transferred"
    assert choice.schedule.knobs in choice.schedule.template.space
    assert choice.schedule.knobs["blocks"] > default["blocks"]


def test_the_search_stops_when_nothing_is_left_to_gain(tasks):
    assert 16 < len(search(tasks[:1], RecordIndex(), 10_000)) < len(tasks[0].schedules) / 3


@pytest.mark.parametrize(("share", "is_searched"), [(0.5, True), (0.97, False), (3, True)])
def test_a_kernel_at_its_measured_limit_gets_one_trial(tasks, share, is_searched):
    """One that is far past its limit shows that the limit is wrong."""
    (first,), nominal = search(tasks[:1], RecordIndex(), 1), Rates.nominal(tasks[0].device)
    gain = tasks[0].least_seconds(nominal) / first.outcome.seconds / share
    rates = Rates(*(gain * each for each in astuple(nominal)))
    assert len(search(tasks[:1], RecordIndex(), 12, rates)) == (12 if is_searched else 1)
