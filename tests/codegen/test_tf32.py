"""Which products round to TF32, and how."""

from functools import partial

import numpy as np
import pytest
import torch
from cuda_kernels import run_on_gpu
from networks import Function, fused
from torch import nn

import fusetune
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.integrations.torch_compile.session import torchs_precision
from fusetune.schedules.cuda.templates.matmul import Tf32Gemm
from fusetune.search.task import make_tasks
from fusetune.system import driver


@pytest.mark.parametrize(
    ("precision", "rounded"),
    [
        ("fp32", []),
        ("tf32", ["conv", "matmul"]),
        ("tf32-conv", ["conv"]),
        ("tf32-matmul", ["matmul"]),
    ],
)
def test_only_the_families_that_were_asked_for_can_round(precision, rounded):
    network = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(), nn.Linear(16 * 36, 32)).eval()
    graph = fused(network, torch.randn(16, 8, 8, 8), precision=precision)
    tasks = make_tasks([graph], GPU_ARCHITECTURES["sm_80"])
    own = [t.workload for t in tasks if any(isinstance(each, Tf32Gemm) for each in t.templates)]
    assert [each.family.name for each in own] == rounded
    assert {x.dtype for task in tasks for x in task.workload.inputs} == {"float32"}


def test_a_gpu_without_it_is_refused():
    with pytest.raises(fusetune.FusetuneError, match="tf32 needs a GPU of sm_80"):
        fusetune.build(
            nn.Linear(8, 8).eval(), torch.randn(2, 8), target="cuda:sm_75", precision="tf32"
        )


def test_torch_compile_follows_torchs_settings(request):
    assert [torchs_precision(80, convolves) for convolves in (True, False)] == ["tf32-conv", "fp32"]
    for each, is_allowed in ((torch.backends.cuda.matmul, False), (torch.backends.cudnn, True)):
        request.addfinalizer(partial(setattr, each, "allow_tf32", is_allowed))
    torch.backends.cuda.matmul.allow_tf32 = True
    assert [torchs_precision(capability, True) for capability in (75, 90)] == ["fp32", "tf32"]
    torch.backends.cudnn.allow_tf32 = False
    assert torchs_precision(90, True) == "tf32-matmul"


@pytest.mark.gpu
def test_operands_round_to_the_nearest_and_keep_their_range():
    """Cutting digits off would make a sum of positive products too small by about 7e-4."""
    if (gpu := driver.local_gpu()).capability < 80:
        pytest.skip("this GPU has no TF32")
    a, b = (1 + torch.rand(40, 500)) * 1e20, (1 + torch.rand(500, 24)) * 1e-20
    (call,) = fused(Function(torch.matmul), a, b, precision="tf32").calls
    template = Tf32Gemm(call.workload, gpu)
    actual = run_on_gpu(template, next(iter(template.space)), [a.numpy(), b.numpy()])
    errors = np.abs(actual / (a.double() @ b.double()).numpy().ravel() - 1)
    assert 2e-6 < errors.max() < 1e-4
