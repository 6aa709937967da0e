"""Logs and CPU modules as releases wrote them. They are never made again.

records-1.jsonl also has int8 lines, lines from the emulated GPU, and one whose time was made a
failure. records-1-families.jsonl has the models of stored_models.py, one on the emulated GPU.
"""

import json
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import Function, assert_close, in_float64
from released import stored_models
from torch import nn
from torch.nn import functional as f

import fusetune
from fusetune.cli.main import main
from fusetune.core.families import Unknown
from fusetune.pipeline import stages
from fusetune.records.log import read_logs
from fusetune.schedules.registry import TEMPLATES

HERE = Path(__file__).parent
FIRST, FAMILIES = HERE / "records-1.jsonl", HERE / "records-1-families.jsonl"
DECODING = ("packed_matmul", "cached_attention")
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="they are for SSE4")


def forward(conv, linear, norm, x):
    tokens = norm(f.gelu(linear(f.max_pool2d(conv(x).relu(), 2).flatten(2).mT)))
    return f.scaled_dot_product_attention(tokens, tokens, tokens)


def stored_network():
    network = Function(forward, nn.Conv2d(3, 8, 3), nn.Linear(8, 12), nn.LayerNorm(12))
    # This generator's stream is the one that NumPy keeps for good.
    rng = np.random.RandomState(0)
    for weights in network.parameters():
        weights.data = torch.tensor(rng.normal(0, 0.3, weights.shape)).float()
    return network, torch.randn(1, 3, 10, 12)


def lines_of(log):
    return [json.loads(line) for line in Path(log).read_text().splitlines()]


@pytest.mark.parametrize("log", [FIRST, FAMILIES], ids=lambda log: log.stem)
def test_the_log_opens_whole(log, capsys):
    lines = lines_of(log)
    assert main(["records", "check", str(log), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["records"] == len(lines)
    assert not any(isinstance(each.workload.family, Unknown) for each in read_logs([log]))
    assert main(["records", "merge", str(log), "-o", "new.jsonl"]) == 0
    merged = lines_of("new.jsonl")
    assert len(merged) == len(lines) and all(line in merged for line in lines)


@needs_x86
@pytest.mark.parametrize(
    ("log", "model"),
    [
        (FIRST, lambda: (*stored_network(), {})),
        *((FAMILIES, getattr(stored_models, name)) for name in ("integers", "others", "decoder")),
    ],
    ids=["first", "integers", "others", "decoder"],
)
def test_the_log_still_describes_the_layers_that_it_measured(log, model, monkeypatch):
    """A template's revision may retire its records. It must not change what they describe."""
    (network, inputs, options), drafts, outcome = model(), [], stages._outcome
    monkeypatch.setattr(stages, "_outcome", lambda *a: drafts.append(a[3]) or outcome(*a))
    records = [each for each in read_logs([log]) if each.device.kind == "cpu"]
    fusetune.build(network, inputs, target=records[0].device.model, records=log, **options)
    revisions = {kind.name: kind.revision for kind in TEMPLATES["cpu"]}
    built, stored = {c.task.workload for c in drafts[0].choices}, {r.workload for r in records}
    if "context" in options:
        # That search was too short to reach each of the decoder's kernels.
        assert {each for each in stored if each.family.name in DECODING} <= built
    else:
        # A program stands for generic kernels, and for products of very few columns.
        assert {each for each in built if each.family.name != "program"} <= stored
    for choice in drafts[0].choices:
        own = [each for each in records if each.workload == choice.task.workload]
        is_current = any(revisions[each.template] == each.revision for each in own)
        assert (choice.origin == "measured") == is_current, choice.task.name


@needs_x86
def test_the_first_module_loads_and_computes():
    network, x = stored_network()
    assert_close(fusetune.load(HERE / "module-1.bin")(x.numpy()), in_float64(network, [x])[0])


@needs_x86
@pytest.mark.parametrize(
    ("name", "tolerance"), [("integers", 3e-2), ("lengths", 1e-6), ("halves", 1e-2)]
)
def test_the_modules_of_format_2_load_and_compute(name, tolerance):
    network, (x,), _ = getattr(stored_models, name)()
    actual, expected = fusetune.load(HERE / f"module-2-{name}.bin")(x), network(x).detach()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).double().norm() < tolerance * expected.double().norm()
