import json
import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from networks import onnx_model, randn

from fusetune.frontends import builtin

SCRIPT = Path(__file__).parents[2] / "scripts" / "bench.py"


def test_the_benchmark_compares_engines_that_compute_the_same():
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    onnx.save(onnx_model([node], {"x": [4, 16]}, ["y"], {"w": randn(16, 8)}), "net.onnx")
    options = ["net.onnx", "--no-tune", "--threads", "1", "--rounds", "2", "--json"]
    (row,) = json.loads(subprocess.check_output([sys.executable, SCRIPT, *options]))
    ours, peer = row["engines"]["fusetune"], row["engines"]["onnxruntime"]
    assert ours["relative_error"] < 1e-5
    assert row["speedup"] <= peer["ratio"] == peer["median_ms"] / ours["median_ms"]


@pytest.mark.gpu
@pytest.mark.slow
def test_the_benchmark_runs_on_a_gpu():
    options = ["mlp", "--target", "cuda", "--no-tune", "--rounds", "2", "--json"]
    (row,) = json.loads(subprocess.check_output([sys.executable, SCRIPT, *options]))
    peers = {"torch", "torch.compile"} if torch.cuda.is_available() else set()
    assert row["engines"].keys() == {"fusetune"} | peers
    assert (row["speedup"] is not None) == bool(peers)
    assert all(engine["relative_error"] < 1e-5 for engine in row["engines"].values())


def test_a_gpu_gets_both_batches_both_halves_and_a_language_model():
    listed = subprocess.check_output([sys.executable, SCRIPT, "--target=cuda", "--list"], text=True)
    assert sorted(listed.splitlines()) == sorted(
        f"{model} batch={batch} in {precision}"
        for model in (*builtin.NAMES, "llama_1b")
        for batch in (1, 32)
        for precision in ("fp16", "bf16")
    )


def test_the_language_model_of_a_gpus_runs_is_where_they_look():
    file, _, name = runpy.run_path(SCRIPT)["LANGUAGE_MODEL"].rpartition(":")
    assert f"def {name}(" in Path(file).read_text()


TINY_LLAMA = f"""
import sys
sys.path.append({str(SCRIPT.parent)!r})
from models.architectures import llama_1b

def net():
    sizes = dict(vocab_size=96, hidden_size=64, intermediate_size=96, num_hidden_layers=1)
    return llama_1b(**sizes, num_attention_heads=4, num_key_value_heads=2)
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_a_small_llama_runs_at_each_batch_and_after_a_run_that_fails():
    Path("tiny.py").write_text(TINY_LLAMA)
    options = "--target cuda --precision bf16 --batch 1,32 --input input_ids=batch,8 --no-tune"
    command = [sys.executable, SCRIPT, "tiny.py:missing", "tiny.py:net", *options.split()]
    finished = subprocess.run([*command, "--rounds=1", "--json"], capture_output=True, text=True)
    assert finished.returncode == 1 and "error: missing batch=32 in bf16" in finished.stderr
    rows = json.loads(finished.stdout)
    assert [row["model"] for row in rows] == ["net batch=1", "net batch=32"], finished.stderr
    errors = [engine["relative_error"] for row in rows for engine in row["engines"].values()]
    assert all(1e-3 < error < 3e-2 for error in errors)


@pytest.mark.slow
def test_a_module_with_ranges_is_timed_on_traffic_and_beside_a_fixed_one():
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    onnx.save(onnx_model([node], {"x": ["n", 16]}, ["y"], {"w": randn(16, 8)}), "net.onnx")
    options = "--dim n=1..40 --traffic n=2..31 --requests 22 --at n=5 --fixed --without openvino"
    command = [sys.executable, SCRIPT, "net.onnx", *options.split(), "--no-tune", "--threads=1"]
    mixed, peers, fixed = json.loads(subprocess.check_output([*command, "--rounds=1", "--json"]))
    whole, *thirds = mixed["classes"].values()
    assert whole["requests"] == sum(each["requests"] for each in thirds) == 22
    assert mixed["speedup"] == whole["total_ms"]["onnxruntime"] / whole["total_ms"]["fusetune"]
    assert mixed["relative_error"] < 1e-5
    assert "onnxruntime" in peers["engines"] and "baseline" in fixed["engines"]


PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(1).abs().sum(0)

get_inputs, get_init_inputs = lambda: [torch.randn(9, 300)], list
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_the_check_of_a_gpu_reports_on_tests_and_problems_and_leaves_a_log():
    Path("problems").mkdir()
    Path("problems/scan.py").write_text(PROBLEM)
    Path("problems/broken.py").write_text("raise SystemExit(3)")
    command = [sys.executable, SCRIPT.with_name("study.py"), "gpu_check", "--problems=problems"]
    subprocess.run([*command, "--paths", "Sorts", "--models", "mlp", "--budget=3s"], check=True)
    lines = Path("gpu-check/report.md").read_text().splitlines()
    rows = {
        cells[1].strip(): cells[2:] for cells in (each.split("|") for each in lines) if cells[2:]
    }
    assert "6 passed" in rows["Sorts"][0] and "status 3" in rows["broken"][3]
    assert float(rows["mlp"][0]) > 0 < float(rows["scan"][0])
    assert '"cuda.program"' in Path("gpu-check/records.jsonl").read_text()
