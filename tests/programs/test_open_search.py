"""Tuning a program, whose space is too large to list."""

import numpy as np
import torch
from networks import Function, fused

import fusetune
from fusetune.measure.cases import make_cases
from fusetune.measure.compare import compare_kernel
from fusetune.records.log import read_logs
from fusetune.search.task import make_tasks


def distances(x, y):
    return (x[:, None] - y).square().sum(-1)


def likeness(x, y):
    return (x[:, None] - y).square().add(1).reciprocal().sum(-1)


def test_the_search_leaves_its_pool_and_its_records_serve_other_programs(tmp_path):
    inputs = torch.randn(90, 40), torch.randn(200, 40)
    tuned = fusetune.tune(Function(likeness), inputs, threads=1, trials=24, log="log.jsonl")
    records = list(read_logs([tmp_path / "log.jsonl"]))
    assert all(hasattr(each.outcome, "seconds") for each in records)
    (task,) = make_tasks([fused(Function(likeness), *inputs, programs=True)], records[0].device)
    assert not {frozenset(r.knobs.items()) for r in records} <= {
        frozenset(s.knobs.items()) for s in task.schedules
    }

    (again,) = fusetune.build(Function(likeness), inputs, threads=1, records="log.jsonl").kernels
    assert (again.origin, again.knobs) == ("measured", tuned.kernels[0].knobs)
    similar = Function(lambda x, y: (x[:, None] - y).abs().sum(-1))
    larger = torch.randn(150, 48), torch.randn(260, 48)
    unlike = Function(lambda x, y: (x.T[:, None] - y.T[..., None]).abs().sum(0).amax(0))
    for network, origin in ((similar, "transferred"), (unlike, "predicted")):
        assert (
            fusetune.build(network, larger, threads=1, records="log.jsonl").kernels[0].origin
            == origin
        )


def test_only_a_result_that_rounding_decides_may_differ_from_the_reference():
    network = Function(lambda x, y: (distances(x, y) * 300).floor())
    graph = fused(network, torch.randn(60, 10), torch.randn(70, 10), programs=True)
    ((workload, function),) = graph.functions.items()
    (case,) = make_cases(function)
    (expected,), (other,) = case.expected, case.drifted
    assert 0 < np.mean(expected != other) < 0.5
    assert not compare_kernel(other, expected, workload, case.drifted).problem
    wrong = np.where(expected == other, expected * 1.01, expected)
    assert compare_kernel(wrong, expected, workload, case.drifted).problem
