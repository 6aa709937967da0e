"""What a GPU spreads over blocks: reductions, scans and scatters. And what it then launches."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from cuda_kernels import run_on_gpu
from networks import Function, assert_close, fused, in_float64, stencil
from torch.nn import functional as f

import fusetune
from fusetune.backends.registry import backend_for
from fusetune.backends.targets import resolve_device
from fusetune.core.precision import PRECISIONS
from fusetune.pipeline.options import BuildOptions
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import make_request
from fusetune.pipeline.stages import import_and_fuse
from fusetune.schedules.cuda.occupancy import LAUNCH_SECONDS
from fusetune.schedules.cuda.programs.products import ProductStep
from fusetune.schedules.cuda.templates.program import Program
from fusetune.search.task import make_tasks
from fusetune.system import driver


def check(function, *inputs, tolerance=2e-5):
    """Return the module, whose results agree with torch's in float64."""
    network = Function(function)
    module = fusetune.build(network, inputs, target="cuda")
    results = module.run({s.name: x.numpy() for s, x in zip(module.inputs, inputs, strict=True)})
    for actual, expected in zip(results.values(), in_float64(network, inputs), strict=True):
        if actual.dtype.kind == "f":
            assert_close(actual, expected, tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)
    return module


def multiplies(template, knobs):
    return any(
        isinstance(x, ProductStep) for own in template.tallies(knobs) for x in own.plan.steps
    )


def most_blocks(module):
    return max(blocks for kernel in module.kernels for blocks, _ in kernel.grids)


@pytest.mark.parametrize(
    ("function", "shape", "passes"),
    [
        (torch.sum, (3000, 5000), 1),
        (lambda x: x.sum(0), (200_000, 72), 1),
        (lambda x: x.argmax(1), (100, 50_001), 1),
        (lambda x: f.group_norm(x, 8), (1, 64, 500, 500), 1.5),
        (stencil, (4000, 4000), 1),
        (lambda x: x.cumsum(1), (4000, 4000), 1),
        (lambda x: x.cumsum(0), (12_000_000,), 1.75),
    ],
)
def test_what_moves_many_bytes_fills_a_gpu(function, shape, passes):
    """`passes` is how often the algorithm must move each byte, on average."""
    backend = backend_for(resolve_device("cuda:sm_90", None))
    request = make_request(BuildOptions(Function(function), (torch.empty(shape),)))
    (task,) = make_tasks(import_and_fuse(request, backend, Reporter(False))[1], backend.device)
    best = task.schedules[0]
    launches = best.template.launches(best.knobs)
    floor = passes * task.workload.touched_bytes / backend.device.roofline[1]
    seconds = best.template.estimate(best.knobs).seconds - len(launches) * LAUNCH_SECONDS
    assert floor * 0.95 < seconds < floor * 1.5
    assert max(each.blocks for each in launches) >= 64
    assert not backend.spills(best, "kernel")


@pytest.mark.gpu
def test_blocks_share_an_argmax_whose_first_maximum_or_nan_wins():
    x = torch.randint(0, 50, (3, 70_001)).float()
    x[1, [60_000, 40_000]], x[2] = torch.nan, -torch.inf
    assert most_blocks(check(lambda x: x.argmax(1), x)) > len(x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_program_computes_on_halves_in_float32_and_rounds_once(dtype):
    def function(x):
        return x / (x.abs().sum(1, keepdim=True) + 1), x.cumsum(1), x.cummax(1).values, x.mean(0)

    x = torch.randn(6, 3000).to(dtype)
    x[2, 9] = torch.nan
    module = fusetune.build(Function(function), (x,), target="cuda")
    assert {kernel.template for kernel in module.kernels} <= {"cuda.program", "cuda.rows"}
    for actual, exact in zip(module(x), function(x.double()), strict=True):
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(
            actual.double(), exact, rtol=0.51 * step, atol=1e-6, equal_nan=True
        )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
def test_a_product_in_a_program_uses_tensor_cores(precision, request):
    """Each factor is exact in 16 bits, so nothing is rounded."""
    if driver.local_gpu().capability < PRECISIONS[precision].oldest_capability:
        pytest.skip(f"this GPU has no {precision}")
    rng, draws = random.Random(precision), request.config.getoption("schedules")
    rows, columns, depth = (rng.choice([48, 75, 130]) for _ in range(3))
    a, b = (torch.randint(-9, 9, (2, n, depth)) / 8 for n in (rows, columns))
    network = Function(lambda a, b: (a.abs()[:, :, None] * (b + 1)[:, None]).sum(3).tanh().amax(2))
    (call,) = fused(network, a, b, precision=precision, programs=True, is_for_gpu=True).calls
    template, (expected,) = Program(call.workload, driver.local_gpu()), in_float64(network, (a, b))
    inputs = [(a, b)[each].numpy() for each in call.inputs]
    drawn = (template.space.draw(rng) for _ in range(300 * draws))
    chosen = list(islice((knobs for knobs in drawn if multiplies(template, knobs)), draws))
    assert len(chosen) == draws and "mma" in template.emit(chosen[0]).script()
    for knobs in chosen:
        assert_close(run_on_gpu(template, knobs, inputs), expected.ravel())


@pytest.mark.gpu
def test_no_round_is_staged_beyond_the_end_of_a_reduction():
    """The last tile has 2 of its 64 steps. Its later rounds would read before shared memory."""
    a, b = torch.randn(40, 66), torch.randn(24, 66)
    network = Function(lambda a, b: (a[:, None] - b).abs().sum(2))
    (call,) = fused(network, a, b, programs=True, is_for_gpu=True).calls
    template, (expected,) = Program(call.workload, driver.local_gpu()), in_float64(network, (a, b))
    knobs = {**next(iter(template.space)), "tile0_0": 16, "tile0_1": 16, "tile0_2": 64, "depth0": 4}
    inputs = [(a, b)[each].numpy() for each in call.inputs]
    assert_close(run_on_gpu(template, knobs, inputs), expected.ravel())


@pytest.mark.gpu
def test_blocks_share_a_norm_far_from_zero():
    x = torch.randn(1, 4, 300, 301) + 100
    assert most_blocks(check(lambda x: f.group_norm(x, 2), x)) > 2


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "axis"), [((100_003,), 0), ((5, 4100), 1), ((3001, 9), 0)])
def test_a_scan_is_the_same_in_digits(shape, axis):
    def scans(x, whole):
        return (1 + x / 1000).cumprod(axis), x.flip(axis).cumsum(axis), whole.cumsum(axis)

    module = check(scans, torch.randn(shape), torch.randint(-(2**40), 2**40, shape))
    assert most_blocks(module) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64])
def test_updates_of_one_place_combine_and_the_last_one_wins(dtype, monkeypatch):
    monkeypatch.setenv("EMULATOR_REVERSES", "1")

    def scatters(table, places, x):
        combined = (table.scatter_reduce(0, places, x, op) for op in ("sum", "amax", "amin"))
        signs = torch.where(x < 0, -1, 1).to(x.dtype)
        return (
            *combined,
            table.scatter_reduce(0, places, signs, "prod"),
            table.scatter(0, places, x),
        )

    table, x = ((torch.randn(rows, 3) * 9).to(dtype) for rows in (50, 700))
    if dtype.is_floating_point:
        x[5, 1] = table[7, 2] = torch.nan
    assert most_blocks(check(scatters, table, torch.randint(0, 45, x.shape), x)) > 1
