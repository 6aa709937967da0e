"""Records that a later release wrote are no damage."""

import json
from pathlib import Path

import pytest
from sample_records import timed

from fusetune.cli.main import main

GOOD = timed(256, 0.5).to_json()
LATER = {"versions": {"fusetune": "999.0.0", "tvm": "1.0"}}
CHANGES = {
    "format": {"format": 2},
    "template": {"template": "cpu.future"},
    "family": {"workload": GOOD["workload"] | {"family": "future"}},
    "params": {"workload": GOOD["workload"] | {"params": {"precision": "tf99"}}},
    "device": {"device": {"kind": "npu"}},
    "knobs": {"knobs": {"span": 256, "unroll": 2}, **LATER},
    "form-of-knobs": {"knobs": {"order": [1, 0]}, **LATER},
}


@pytest.mark.parametrize("change", CHANGES)
def test_check_passes_them_and_merge_keeps_them(change, capsys):
    later = json.loads(json.dumps(GOOD | CHANGES[change]))
    Path("a.jsonl").write_text(f"{json.dumps(GOOD)}\n{json.dumps(later)}\n")
    assert main(["records", "check", "a.jsonl"]) == 0
    assert "2 records; no line is bad, and 1 need a later release" in capsys.readouterr().out
    assert main(["records", "merge", "a.jsonl", "-o", "b.jsonl"]) == 0
    assert later in map(json.loads, Path("b.jsonl").read_text().splitlines())


def test_a_deleted_template_needs_no_later_release(capsys):
    Path("a.jsonl").write_text(json.dumps(GOOD | {"template": "cpu.extremum"}))
    assert main(["records", "check", "a.jsonl"]) == 0
    assert "every line is good" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["knobs", "form-of-knobs"])
def test_the_same_knobs_from_this_release_are_bad(change):
    Path("a.jsonl").write_text(json.dumps(GOOD | {"knobs": CHANGES[change]["knobs"]}))
    assert main(["records", "check", "a.jsonl"]) == 1
