"""What tells a user where the time goes, and the cache that makes a second build quick."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import build_and_check
from torch import nn

import fusetune
from fusetune.backends.cpu.backend import CpuBackend
from fusetune.cli.main import main
from fusetune.cli.tables import duration
from fusetune.system import cache

NETWORK = """
from collections import OrderedDict
from torch import nn
body = nn.Sequential(nn.Conv2d(8, 64, 3), nn.ReLU(), nn.BatchNorm2d(64), nn.MaxPool2d(2))
net = nn.Sequential(OrderedDict(body=body, last=nn.Softmax(1))).eval()
"""
MODEL = ["net.py:net", "--input", "input=1,8,40,40", "--threads", "1", "--no-fuse", "programs"]


def output(capsys, *arguments):
    assert main(list(arguments)) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def test_profile_trace_and_explain_name_the_layers(capsys):
    Path("net.py").write_text(NETWORK)
    assert "body.0 and 2 more" in output(capsys, "build", *MODEL, "-o", "m.so")
    kernels = json.loads(output(capsys, "run", "m.so", "--profile", "--json"))["kernels"]
    assert [k["layers"] for k in kernels] == [["body.0", "body.1", "body.2"], ["body.3"], ["last"]]
    assert all(each["limit_ms"] > 0 for each in kernels)

    by_kernel, by_kind, _ = output(capsys, "run", "m.so", "--profile", "--trace", "t.json").split(
        "\n\n"
    )
    for lines in (by_kernel.splitlines()[1:], by_kind.splitlines()[1:]):
        shares = [float(line.split()[4].rstrip("%")) for line in lines]
        assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(100, abs=0.2)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [each["name"] for each in events[:4]] == ["body.0", "body.3", "last", "body.0"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(events))

    explained = output(capsys, "explain", *MODEL)
    assert (
        "in body.0, body.1, body.2" in explained
        and "Put the norm right after its layer" in explained
    )


def test_durations_have_three_digits_and_no_exponent():
    shown = [duration(each) for each in (0.0004321, 0.9996, 9.996, 345.67, 2020, 123456)]
    assert shown == ["0.43 µs", "1.00 ms", "10.0 ms", "346 ms", "2.02 s", "123 s"]


def test_new_weights_compile_nothing_and_a_damaged_cache_only_costs_time(monkeypatch):
    compiled, compile_function = [], CpuBackend.compile_function

    def counting(self, function, name):
        compiled.append(name)
        return compile_function(self, function, name)

    def count_for(*layers):
        compiled.clear()
        build_and_check(nn.Sequential(nn.Linear(9, 20), *layers).eval(), (5, 9))
        return len(compiled)

    monkeypatch.setattr(CpuBackend, "compile_function", counting)
    assert [count_for(nn.LeakyReLU(slope), nn.Softmax(1)) for slope in (0.1, 0.1, 0.2)] == [2, 0, 1]
    for path in (cache.cache_folder() / "kernels").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert count_for(nn.LeakyReLU(0.1), nn.Softmax(1)) == 2
    monkeypatch.setattr(cache, "_MOST_BYTES", 0)
    fusetune.build(nn.ReLU().eval(), torch.randn(3))
    assert not list((cache.cache_folder() / "kernels").iterdir())
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/none")
    assert np.isfinite(
        fusetune.build(nn.Tanh().eval(), torch.randn(3))(np.ones(3, np.float32))
    ).all()
