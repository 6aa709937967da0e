"""`--precision bf16`, beyond what the tests of each template and of tuning cover."""

import subprocess
import sys
from pathlib import Path

import gpu_models
import numpy as np
import pytest
import torch
from networks import Function, assert_close, fused, in_float64
from torch import nn

import fusetune
from fusetune.measure import jobs
from fusetune.measure.cases import writes_of
from fusetune.measure.worker import JobError
from fusetune.records.index import RecordIndex
from fusetune.search.choose import choose
from fusetune.search.task import make_tasks
from fusetune.system import driver

pytestmark = pytest.mark.gpu

WITHOUT_ML_DTYPES = """
import sys
sys.modules.update(ml_dtypes=None, torch=None)
import fusetune, numpy as np
np.save("y.npy", fusetune.load("net.so")(np.load("x.npy")))
"""


def test_it_has_the_range_of_float32_and_deploys_without_ml_dtypes():
    network = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 16)).eval()
    x = 1e9 * torch.randn(20, 24)
    module = fusetune.build(network, x, precision="bf16", output="net.so")
    assert "bfloat16" in {each.dtype for each in module._manifest.weights}
    np.save("x.npy", x.numpy())
    subprocess.run([sys.executable, "-c", WITHOUT_ML_DTYPES], check=True)
    assert_close(np.load("y.npy"), in_float64(network, [x])[0], 1e-2)


def losing_a_term(monkeypatch, kind):
    """Make a template leave one product out of each sum, by a zero among its weights."""
    pack = kind.pack

    def lossy(self, knobs, position, buffer):
        if position == 1:
            buffer, view = buffer.reshape(-1).copy(), self.workload.operands[1].view
            buffer[view.gather(np.arange(buffer.size))[..., -1, :]] = 0
        return pack(self, knobs, position, buffer)

    monkeypatch.setattr(kind, "pack", lossy)


def test_a_candidate_that_loses_one_term_in_4096_is_wrong(monkeypatch):
    layers = nn.Linear(4096, 32), nn.Linear(32, 32)
    network = Function(lambda a, b, x: b(a(x).tanh()), *layers)
    graph = fused(network, torch.randn(32, 4096), precision="bf16")
    first, _ = choose(make_tasks([graph], driver.local_gpu()), RecordIndex())
    assert first.task.workload.output.dtype == "bfloat16"
    jobs.write_case(first.task.function, case := Path("case.npz").absolute())
    built = jobs.build(first.schedule, Path("kernel.so").absolute())
    assert jobs.verify_and_time(built, case, writes_of(first.task.function))
    losing_a_term(monkeypatch, type(first.schedule.template))
    with pytest.raises(JobError, match="relative error"):
        jobs.verify_and_time(built, case, writes_of(first.task.function))


@pytest.mark.slow
def test_a_module_that_loses_one_term_in_128_is_refused(monkeypatch):
    network, x = nn.Linear(128, 64).eval(), torch.randn(64, 128)
    (task,) = make_tasks([fused(network, x, precision="bf16")], driver.local_gpu())
    for template in task.templates:
        losing_a_term(monkeypatch, type(template))
    with pytest.raises(fusetune.FusetuneError, match=r"relative error is .*, above 0\.06"):
        fusetune.build(network, x, precision="bf16")


@pytest.mark.slow
@pytest.mark.parametrize("make", [gpu_models.convolutional, gpu_models.transformer])
def test_it_takes_int8_weights(make):
    network, (x,) = make()
    module = fusetune.build(network, x, precision="bf16", quantize="int8")
    assert "int8" in {each.dtype for each in module._manifest.weights}
    assert_close(module(x).numpy(), in_float64(network, [x])[0], 3e-2)


@pytest.mark.slow
def test_it_is_an_option_of_torch_compile():
    network, (x,) = gpu_models.layer()
    options = {"target": "cuda", "precision": "bf16"}
    with torch.no_grad():
        y = torch.compile(network, backend="fusetune", options=options)(x).numpy()
    (expected,) = in_float64(network, [x])
    assert 1e-3 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < 5e-3
