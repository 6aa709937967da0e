"""A module that fails verification is rebuilt without the template that is at fault."""

from pathlib import Path

import faulty
import numpy as np
import pytest
import torch
from cuda_streams import needs_emulator
from networks import Function, assert_close, in_float64
from torch import nn

import fusetune
from fusetune import FusetuneError
from fusetune.core.families import Elementwise
from fusetune.pipeline import make_module, verifier
from fusetune.records.log import read_logs
from fusetune.records.record import Failure
from fusetune.schedules.cpu.templates.matmul import Matmul
from fusetune.schedules.registry import TEMPLATES

X = torch.randn(5, 203)
OPTIONS = {"log": "log.jsonl", "shipped_records": False, "output": "net.so"}
slow = pytest.mark.slow


@pytest.fixture
def events(monkeypatch):
    """Each file that a new process ran, and each that this one loaded, in order."""
    seen = []

    def watch(owner, name, event):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.append(event) or real(*a, **k))

    watch(verifier, "run_in_fresh_process", "verify")
    watch(make_module, "open_module", "load")
    Path("log.jsonl").touch()
    return seen


@pytest.fixture(autouse=True)
def maps_keep_their_templates(monkeypatch):
    monkeypatch.setattr(Elementwise, "template_gain", lambda *_: 1.1)


def offer(monkeypatch, target, *kinds):
    monkeypatch.setitem(TEMPLATES, target, (*TEMPLATES[target], *kinds))


def logged():
    return [(each.template, each.outcome) for each in read_logs([Path("log.jsonl")])]


@pytest.mark.parametrize(
    ("target", "kind", "failure", "cause"),
    [
        ("cpu", faulty.Wrong, "wrong", "disagrees with torch"),
        pytest.param("cpu", faulty.Crashing, "crash", "it crashed", marks=slow),
        pytest.param("cpu", faulty.Hanging, "timeout", "did not finish in 15 s", marks=slow),
        pytest.param("cuda", faulty.Straying, "run", "(?i:illegal)", marks=[pytest.mark.gpu, slow]),
        pytest.param(
            *("cuda", faulty.Spinning, "timeout", "did not finish in 15 s"),
            marks=[pytest.mark.gpu, needs_emulator, slow],
        ),
    ],
)
def test_a_faulty_template_is_dropped_and_named(monkeypatch, events, target, kind, failure, cause):
    offer(monkeypatch, target, kind)
    options = OPTIONS | {"target": target, "verify_timeout": 15 if failure == "timeout" else None}
    with pytest.warns(UserWarning, match=rf"rebuilt without test\.negate, .*{cause}"):
        fusetune.build(Function(torch.neg), X, **options)
    assert events == ["verify", "verify", "load"]
    assert logged() == [("test.negate", Failure(failure))]
    assert torch.equal(fusetune.load("net.so")(X), -X)

    events.clear()
    (kernel,) = fusetune.build(Function(torch.neg), X, **options).kernels
    assert (kernel.template, events) == (f"{target}.elementwise", ["verify", "load"])


@pytest.fixture
def two_suspects(monkeypatch):
    """Workers do not see what is patched in this process, so no candidate of these fails."""
    offer(monkeypatch, "cpu", faulty.Sound, faulty.SoundMatmul)
    return Function(lambda linear, x: (-x, linear(x)), nn.Linear(203, 8))


@slow
def test_a_fault_that_shows_only_in_the_module_costs_no_other_template(
    monkeypatch, events, two_suspects
):
    emit = faulty.Sound.emit
    monkeypatch.setattr(faulty.Sound, "emit", lambda self, _: emit(self, faulty.Wrong.knobs))
    with pytest.warns(UserWarning, match=r"rebuilt without test\.negate, and may"):
        module = fusetune.build(two_suspects, X, **OPTIONS)
    assert {kernel.template for kernel in module.kernels} == {"cpu.elementwise", "test.matmul"}
    for actual, expected in zip(module(X), in_float64(two_suspects, [X]), strict=True):
        assert_close(actual.numpy(), expected)
    assert logged() == []


def test_a_failure_that_no_template_explains_costs_one_rebuild(monkeypatch, events, two_suspects):
    pack = Matmul.pack
    monkeypatch.setattr(Matmul, "pack", lambda *args: pack(*args) * np.float32(1.01))
    with pytest.raises(FusetuneError, match=r"disagrees with torch: .* No module was written"):
        fusetune.build(two_suspects, X, **OPTIONS)
    assert events == ["verify", "verify"] and not Path("net.so").exists()


def test_a_hang_of_a_template_that_has_no_substitute_is_an_error(monkeypatch, events):
    monkeypatch.setitem(TEMPLATES, "cpu", (faulty.Hanging,))
    with pytest.raises(FusetuneError, match=r"did not finish in 2 s.* raise --verify-timeout"):
        fusetune.build(Function(torch.neg), X, **OPTIONS, verify_timeout=2)
    assert events == ["verify"] and not Path("net.so").exists()
