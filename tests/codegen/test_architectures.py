"""Which GPUs can be built for, and which of them a module runs on."""

import json
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import tvm
from emulator.emulated import emulate
from gpu_models import wide_layer
from networks import Function, fused
from torch import nn

import fusetune
from fusetune.backends.cuda.dependent_launch import DEPENDENT
from fusetune.backends.cuda.toolchain import toolchain
from fusetune.backends.registry import backend_for
from fusetune.backends.targets import resolve_device
from fusetune.cli.main import main
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.records.index import RecordIndex
from fusetune.records.log import append_records
from fusetune.records.record import Record, Timing
from fusetune.search.choose import choose
from fusetune.search.task import make_tasks
from fusetune.system import driver

pytestmark = pytest.mark.filterwarnings("ignore:nothing was run")


def test_every_architecture_of_nvrtc_is_a_target():
    graph = fused(nn.Linear(16, 16).eval(), torch.randn(9, 16), precision="fp16")
    assert {"sm_87", "sm_103", "sm_110", "sm_121"} <= set(toolchain().architectures())
    for isa in toolchain().architectures():
        device = resolve_device(f"cuda:{isa}", None)
        (choice,) = choose(make_tasks([graph], device), RecordIndex())
        assert device.isa == isa and not backend_for(device).spills(choice.schedule, "kernel")


@pytest.mark.parametrize("isa", ["sm_100", "sm_120", "sm_89"])
def test_sm_90a_is_refused_on_any_other_gpu_by_name(isa, monkeypatch):
    fusetune.build(Function(torch.neg), torch.randn(5), target="cuda:sm_90a").save("own.so")
    monkeypatch.setattr(driver, "local_gpu", lambda index=0: GPU_ARCHITECTURES[isa])
    with pytest.raises(
        fusetune.FusetuneError, match=f"built for sm_90a, .* this is any GPU, {isa}"
    ):
        fusetune.load("own.so")


def test_only_sm_90a_takes_more_shared_memory_and_both_share_their_records(tmp_path, capsys):
    network, x = wide_layer()
    graph = fused(network, *x, precision="fp16", narrow_types=["float16"])
    portable, exclusive = (resolve_device(f"cuda:{isa}", None) for isa in ("sm_90", "sm_90a"))
    (task,) = make_tasks([graph], replace(exclusive, model="Some GPU"))
    (narrow,) = make_tasks([graph], replace(portable, model="Some GPU"))

    def most_kib(task):
        own = (each for each in task.schedules if each.template.name == "cuda.warpgroup_gemm")
        return (
            max(each.template.estimate(each.knobs).features["shared_bytes"] for each in own) / 1024
        )

    assert most_kib(narrow) <= 99 < 200 < most_kib(task) <= 227
    large, small = choose([task], RecordIndex())[0].schedule, narrow.schedules[-1]
    record = partial(Record, task.workload, task.device)
    records = [
        record(s.template.name, s.template.revision, s.knobs, Timing(t, 0, 1, method="graph"))
        for s, t in ((large, 1e-5), (small, 2e-5))
    ]
    append_records(tmp_path / "own.jsonl", records)
    assert main(["records", "check", "own.jsonl"]) == 0, capsys.readouterr()
    assert choose([task], RecordIndex(records))[0].schedule.key == large.key
    named = resolve_device("cuda:Some GPU", None, RecordIndex(records).devices)
    (choice,) = choose(make_tasks([graph], named), RecordIndex(records))
    assert (choice.origin, choice.schedule.key) == ("measured", small.key)


def test_the_summary_says_when_sm_90a_would_gain(capsys, request):
    wide = f"{request.config.rootpath}/tests/gpu_models.py:wide_layer"

    def notes(model, target):
        assert main(["build", model, "--target", target, "--precision", "fp16", "--json"]) == 0
        return " ".join(json.loads(capsys.readouterr().out)["notes"])

    assert "--target cuda:sm_90a" in notes(wide, "cuda:sm_90")
    assert "--target cuda:sm_90a" not in notes(wide, "cuda:sm_90a")
    assert "--target cuda:sm_90a" not in notes("mlp", "cuda:sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("here", ["sm_90", "sm_100", "sm_120"])
def test_a_module_for_sm_90_is_right_on_later_gpus(here, request):
    model = f"{request.config.rootpath}/tests/gpu_models.py:transformer"
    build = ["build", model, "--target", "cuda:sm_90", "--precision", "fp16", "--json"]
    finished = emulate("--arch", here, sys.executable, "-m", "fusetune", *build)
    assert finished.returncode == 0, finished.stderr
    summary = json.loads(finished.stdout)
    used = {kernel["template"] for kernel in summary["kernels"]}
    assert summary["verified"] and {"cuda.warpgroup_gemm", "cuda.pipelined_attention"} <= used


def test_sm_100a_takes_more_shared_memory_too():
    network, x = wide_layer()
    graph = fused(network, *x, precision="fp16", narrow_types=["float16"])

    def most_kib(isa):
        (task,) = make_tasks([graph], resolve_device(f"cuda:{isa}", None))
        features = (each.template.estimate(each.knobs).features for each in task.schedules)
        return max(each["shared_bytes"] for each in features) / 1024

    assert most_kib("sm_100") <= 99 < 200 < most_kib("sm_100a") <= 227


@pytest.mark.parametrize("is_trial", [False, True])
def test_a_candidate_is_never_launched_dependently(is_trial):
    network, x = wide_layer()
    graph = fused(network, *x, precision="fp16", narrow_types=["float16"])
    (task,) = make_tasks([graph], device := GPU_ARCHITECTURES["sm_90"])
    schedule = next(each for each in task.schedules if each.template.name == "cuda.warpgroup_gemm")
    backend = backend_for(device)
    module = (backend.compile_trial if is_trial else backend.compile_function)(schedule.function)
    launches = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    assert (DEPENDENT.encode() in launches) != is_trial
