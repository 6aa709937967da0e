from pathlib import Path

import torch

from fusetune.schedules.cpu import loops
from fusetune.tir.statements import integer
from harness.recorder import Case, record


def test_recordings_are_equal_until_the_code_changes(monkeypatch):
    network = torch.nn.Sequential(torch.nn.Linear(40, 48), torch.nn.GELU()).eval()
    case = Case(network, torch.randn(9, 40), {"target": "cpu:avx2", "threads": 2})

    def recorded(name):
        Path(name).mkdir()
        record("layer", case, Path(name))
        return {path.name: path.read_text() for path in Path(name).iterdir()}

    first = recorded("first")
    assert recorded("again") == first
    monkeypatch.setattr(loops, "prefetch", lambda buffer, position: loops.keep(integer(position)))
    changed = recorded("changed")
    assert changed.keys() == first.keys() and all(changed[name] != first[name] for name in first)
