"""Tuning a program, whose space is too large to list."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from networks import Function, build_and_check, fused

import fusetune
from fusetune.backends.cpu.backend import CpuBackend
from fusetune.fusion.programs import fuse_programs
from fusetune.measure.cases import make_cases
from fusetune.measure.compare import compare_kernel
from fusetune.records.log import append_records, read_logs
from fusetune.search.task import Task, make_tasks


def distances(x, y):
    return (x[:, None] - y).square().sum(-1)


def likeness(x, y):
    return (x[:, None] - y).square().add(1).reciprocal().sum(-1)


def test_the_search_leaves_its_pool_and_its_records_serve_other_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(Task, "least_seconds", lambda *_: 0)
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


@pytest.mark.parametrize("apart", [False, True])
def test_measurements_decide_a_doubtful_fusion(apart, tmp_path, monkeypatch):
    monkeypatch.setattr(fuse_programs, "_DOUBT", 100)
    monkeypatch.setattr(fuse_programs, "_WORTH_DOUBTING", 0)
    network, shape = Function(lambda x: x / (x.abs().sum(-1, keepdim=True) + 1)), (30, 50)
    (joined,) = fused(network, torch.randn(shape), programs=True).functions
    fusetune.tune(network, torch.randn(shape), threads=1, trials=3, log="log.jsonl")
    records = read_logs([tmp_path / "log.jsonl"])
    assert len({each.workload for each in records}) == 3

    def timed(record):
        seconds = 3 if (record.workload == joined) == apart else 1
        return replace(record, outcome=replace(record.outcome, seconds=seconds))

    append_records(tmp_path / "other.jsonl", list(map(timed, records)))
    module = build_and_check(network, shape, threads=1, records="other.jsonl")
    assert [each.origin for each in module.kernels] == ["measured"] * (1 + apart)


@pytest.mark.parametrize(
    ("function", "dtype", "share"),
    [
        (distances, torch.float32, 1.5),
        (lambda x, y: (x[:, None] * y).amax(-1), torch.float32, 1),
        (lambda x, y: x @ y.T, torch.float64, 0.5),
    ],
)
def test_a_program_s_peak_follows_its_products_and_its_type(function, dtype, share):
    inputs = tuple(torch.randn(2, 24, 16, dtype=dtype))
    (kernel,) = fusetune.build(Function(function), inputs, threads=1).kernels
    peak = CpuBackend.default_device(1).roofline[0]
    assert kernel.peak_gflops == pytest.approx(share * peak / 1e9, rel=0.01)
