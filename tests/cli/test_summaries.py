"""What the summary and the report say about records and limits."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import fusetune
from fusetune.backends.cpu import rates
from fusetune.backends.registry import backend_for
from fusetune.cli.main import main
from fusetune.core.device import Rates
from fusetune.records.index import RecordIndex
from fusetune.records.log import read_logs
from fusetune.records.overview import search_histories
from fusetune.records.record import Occasion
from fusetune.system import host
from fusetune.tir.statements import define

STORED = Path(__file__).parents[1] / "released" / "records-1.jsonl"


def test_the_summary_says_why_records_do_not_apply(capsys):
    def records(*options):
        assert main([*options, "mlp", "--log", "own.jsonl", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["records"]

    records("tune", "--trials=3", "--threads=1")
    lines = [json.loads(line) for line in Path("own.jsonl").read_text().splitlines()]
    Path("old.jsonl").write_text(json.dumps(lines[0] | {"revision": 0}))
    count = len(lines)
    assert records("build", "--threads=1", "--records=old.jsonl") == (
        f"{count} of {count + 1} apply; 1 are of another revision of their template. "
        "Of 3 distinct kernels, 3 are measured and 0 transferred"
    )
    said = records("build", "--threads=2")
    assert said.startswith(f"0 of {count} apply; {count} are from ")
    assert said.endswith("1 thread. Of 3 distinct kernels, 0 are measured and 3 transferred")


def test_a_log_for_another_kind_of_device_is_not_passed_over_in_silence():
    lines = [line for line in STORED.read_text().splitlines() if '"cuda"' in line]
    Path("gpu.jsonl").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match="the records are all for cuda, so none serves"):
        fusetune.build(nn.ReLU().eval(), torch.randn(4), records="gpu.jsonl")


def test_only_this_processor_has_its_rates_measured_and_only_once(monkeypatch):
    here = host.host_device(host.instruction_sets()[0], 1)
    first = backend_for(here).rates(3e6)
    assert first != Rates.nominal(here) and min(first.flops, first.memory, first.cache) > 0
    monkeypatch.setattr(rates, "billions_a_second", None)
    assert backend_for(here).rates(3e6) == first
    other = replace(here, model="another")
    assert backend_for(other).rates() == Rates.nominal(other)


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_the_loop_that_measures_the_peak_keeps_each_sum_in_a_register(isa, monkeypatch):
    """As one long vector, which LLVM takes apart, they gave a tenth of the peak."""
    monkeypatch.setattr(rates, "_call", lambda own, body, _: own.compile_function(define(body)))
    device = host.host_device(isa, 1)
    compiled, _ = rates.peak_loop(backend_for(device))
    assert compiled.inspect_source().count(f"phi <{device.lanes} x float>") == 12


def test_a_latency_curve_starts_when_every_kernel_has_been_timed():
    records = [each for each in read_logs([STORED]) if each.device.kind == "cpu"]
    a, b = list({each.workload: each for each in records}.values())[:2]
    trials = [(a, 0.8, 9.0), (b, 0.8, 5.0), (a, 1.2, 5.0), (b, 1.5, 4.0)]
    index = RecordIndex(replace(r, search=Occasion("then", *point, "")) for r, *point in trials)
    assert search_histories(index, a.device) == {"then": [(1.2, 5.0), (1.5, 4.0)]}
