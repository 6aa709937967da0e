"""Both of the CPU's ways to sort, against a stable sort by torch."""

from dataclasses import replace

import pytest
import torch
from cpu_kernels import run_on_cpu
from networks import Function, fused

from fusetune.backends.cpu.backend import CpuBackend
from fusetune.schedules.cpu.templates.order import Order

HOST = CpuBackend.default_device(2)


@pytest.mark.parametrize(
    ("length", "count", "isa"),
    [(3, 2, "avx512"), (70, 70, "neon"), (1000, 9, "avx2"), (20_001, 20_001, "avx512")],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_ties_and_nans_come_out_in_order(length, count, isa, dtype):
    x, largest = (torch.randn(3, length) * 40).round().to(dtype), length % 2 == 0
    if dtype.is_floating_point:
        x[0, ::7], x[1, 1::5], x[2, ::2] = torch.nan, -0.0, -torch.inf
    network = Function(lambda x: x.topk(count, largest=largest).indices)
    (call,) = fused(network, x).calls
    template = Order(call.workload, replace(HOST, isa=isa))
    expected = x.sort(stable=True, descending=largest).indices[:, :count]
    for knobs in template.space:
        assert (
            run_on_cpu(template, knobs, call, [x.numpy()], HOST).tolist()
            == expected.ravel().tolist()
        )
