import json
from pathlib import Path

import gpu_models
import numpy as np
import pytest
import torch
from cuda_streams import needs_emulator, traced, upload
from networks import assert_close, in_float64

import fusetune
from fusetune.cli.main import main
from fusetune.core.arrays import random_array
from fusetune.measure.race import Race
from fusetune.pipeline import tournament, verifier
from fusetune.records.log import read_logs
from fusetune.system import driver

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        pytest.param("convolutional", "fp32", 1e-5, marks=pytest.mark.slow),
        pytest.param("convolutional", "fp16", 3e-3, marks=pytest.mark.slow),
        pytest.param("transformer", "fp32", 1e-5, marks=pytest.mark.slow),
        ("transformer", "fp16", 3e-3),
        pytest.param("convolutional", "tf32", 3e-3, marks=pytest.mark.slow),
        pytest.param("convolutional", "bf16", 1e-2, marks=pytest.mark.slow),
        pytest.param("transformer", "bf16", 1e-2, marks=pytest.mark.slow),
    ],
)
def test_a_tuned_module_matches_float64(capsys, name, precision, tolerance):
    options = ["--precision", precision, "--trials", "16", "--log", "gpu.jsonl", "-o", "net.so"]
    assert main(["tune", f"gpu_models:{name}", "--target", "cuda", *options, "--json"]) == 0
    summary, records = json.loads(capsys.readouterr().out), read_logs([Path("gpu.jsonl")])
    assert (summary["trials"], summary["verified"], summary["notes"]) == (16, True, [])
    assert {kernel["origin"] for kernel in summary["kernels"]} == {"measured"}
    assert {record.device for record in records} == {driver.local_gpu()}
    templates = {kernel["template"] for kernel in summary["kernels"]}
    in_halves = not templates.isdisjoint({"cuda.tensor_gemm", "cuda.warpgroup_gemm"})
    assert in_halves == (precision in ("fp16", "bf16"))
    assert any(record.template == "cuda.tf32_gemm" for record in records) == (precision == "tf32")

    network, (example,) = getattr(gpu_models, name)()
    x = torch.randn_like(example)
    (expected,), actual = in_float64(network, [x]), fusetune.load("net.so")(x)
    assert actual.dtype == torch.float32
    assert np.linalg.norm(actual.numpy() - expected) < tolerance * np.linalg.norm(expected)


@needs_emulator
@pytest.mark.parametrize("ratios", [[0.9] * 9, [1.1] * 9])
def test_dependent_launch_is_kept_only_if_it_wins(monkeypatch, capsys, ratios):
    if driver.local_gpu().capability < 90:
        pytest.skip("it needs sm_90")
    monkeypatch.setattr(tournament, "race_modules", lambda *_: Race.judge(ratios))
    options = ["--trials", "1", "-o", "net.so", "--json"]
    assert main(["tune", "gpu_models:scanning", "--target", "cuda", *options]) == 0
    is_on = json.loads(capsys.readouterr().out)["dependent_launch"]
    assert is_on == (ratios[0] < 1)
    with traced() as counts:
        module = fusetune.load("net.so")
    launches = sum(kernel.launches for kernel in module.kernels)
    dependent = launches - 1 if is_on else 0
    assert (counts["dependent node"], counts["node"]) == (dependent, launches - dependent)
    network, (x,) = gpu_models.scanning()
    assert_close(module(x).numpy(), in_float64(network, [x])[0])


@needs_emulator
@pytest.mark.slow
def test_a_build_with_dependent_launch_that_fails_is_never_run_here(monkeypatch):
    if driver.local_gpu().capability < 90:
        pytest.skip("it needs sm_90")
    verify = verifier.Verifier.verify

    def refusing(self, draft):
        if draft.manifest.dependent_launch:
            raise fusetune.FusetuneError("the module crashed. No module was written")
        return verify(self, draft)

    monkeypatch.setattr(verifier.Verifier, "verify", refusing)
    monkeypatch.setattr(tournament, "race_modules", None)
    network, (x,) = gpu_models.scanning()
    with pytest.warns(UserWarning, match="dependent launch is off, as with it the module crashed;"):
        module = fusetune.tune(network, x, trials=1)
    assert_close(module(x).numpy(), in_float64(network, [x])[0])


@needs_emulator
def test_a_second_gpu_is_tuned_for_by_its_number(capsys):
    with traced() as counts:
        options = ["--trials", "1", "--log", "gpu.jsonl", "--json"]
        assert main(["tune", "gpu_models:layer", "--target", "cuda:1", *options]) == 0
    assert json.loads(capsys.readouterr().out)["notes"] == []
    (record,) = read_logs([Path("gpu.jsonl")])
    assert record.device == driver.local_gpu(1) != driver.local_gpu(0)
    assert record.outcome.method == "graph" and counts["graph"] > record.outcome.runs
    assert counts["code on GPU 0"] == 0 < counts["code on GPU 1"]
    assert main(["tune", "gpu_models:layer", "--target", "cuda:2"]) == 1
    assert "there is no GPU 2: this process sees 2" in capsys.readouterr().err


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("model", ["resnet18 --input x=1,3,32,32", "bert_mini"])
def test_a_call_of_a_whole_model_is_one_graph_launch(capsys, model):
    options = ["--target", "cuda", "--precision", "fp16", "--trials", "2", "-o", "net.so", "--json"]
    assert main(["tune", *model.split(), *options]) == 0
    assert json.loads(capsys.readouterr().out)["verified"]
    module, rng = fusetune.load("net.so"), np.random.default_rng(0)
    inputs = [upload(random_array(spec, rng)) for spec in module.inputs]
    with traced() as counts:
        module(*inputs)
    copies_indices = any(spec.index_range for spec in module.inputs)
    assert (counts["graph"], counts["launch"]) == (1, copies_indices) and len(module.kernels) > 15
