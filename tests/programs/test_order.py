"""Each way to sort, against a stable sort by torch."""

import random
from dataclasses import replace

import pytest
import torch
from cpu_kernels import run_on_cpu
from cuda_kernels import run_on_gpu
from networks import Function, fused

from fusetune.backends.cpu.backend import CpuBackend
from fusetune.backends.targets import resolve_device
from fusetune.schedules.cpu.templates.order import Order
from fusetune.schedules.cuda.templates import order

HOST = CpuBackend.default_device(2)


def case(length, count, dtype):
    x, largest = (torch.randn(3, length) * 40).round().to(dtype), length % 2 == 0
    if dtype.is_floating_point:
        x[0, ::7], x[1, 1::5], x[2, ::2] = torch.nan, -0.0, -torch.inf
    (call,) = fused(Function(lambda x: x.topk(count, largest=largest).indices), x).calls
    expected = x.sort(stable=True, descending=largest).indices[:, :count]
    return call, x.numpy(), expected.ravel().tolist()


@pytest.mark.parametrize(
    ("length", "count", "isa"),
    [(3, 2, "avx512"), (70, 70, "neon"), (1000, 9, "avx2"), (20_001, 20_001, "avx512")],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_ties_and_nans_come_out_in_order(length, count, isa, dtype):
    call, x, expected = case(length, count, dtype)
    template = Order(call.workload, replace(HOST, isa=isa))
    for knobs in template.space:
        assert run_on_cpu(template, knobs, call, [x], HOST).tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "count", "dtype"),
    [
        (3, 2, torch.int32),
        (70, 70, torch.float32),
        (1000, 1, torch.float32),
        (9001, 50, torch.float32),
        (2500, 300, torch.int32),
        (5001, 5001, torch.float32),
    ],
)
def test_they_do_on_a_gpu_in_one_block_or_in_several(length, count, dtype, request):
    call, x, expected = case(length, count, dtype)
    template = order.Order(call.workload, resolve_device("cuda", None))
    first, *others = template.space
    draws = min(request.config.getoption("schedules") - 1, len(others))
    for knobs in (first, *random.Random(length).sample(others, draws)):
        assert run_on_gpu(template, knobs, [x.ravel()]).tolist() == expected, knobs
