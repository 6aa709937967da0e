"""Default schedules and their estimates, beside what the emulator counts."""

import os

import numpy as np
import pytest
import torch
from cuda_kernels import arguments_after_launch, run_on_gpu
from cuda_streams import needs_emulator
from emulator.counted import counted
from networks import Function, assert_close, fused, stencil
from torch.nn import functional as f

from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.schedules.cuda.occupancy import SECTOR_BYTES
from fusetune.schedules.cuda.templates.program import Program

is_sanitized = pytest.mark.skipif(
    os.environ.get("EMULATOR_SANITIZE") == "1", reason="the sanitiser takes the accesses' reports"
)
pytestmark = [pytest.mark.gpu, needs_emulator, is_sanitized]


def program_of(function, *shapes):
    (call,) = fused(Function(function), *map(torch.randn, shapes), programs=True).calls
    return Program(call.workload, GPU_ARCHITECTURES["sm_80"])


def counts_of(template, knobs):
    draw = np.random.default_rng(0).standard_normal
    inputs = [draw(each.size).astype(each.dtype) for each in template.workload.inputs]
    with counted() as launches:
        arguments_after_launch(template, knobs, inputs)
    assert len(launches) == len(template.launches(knobs))
    return launches


@pytest.mark.parametrize(
    ("function", "shape", "passes"),
    [
        (torch.sum, (1024, 1024), 1),
        (lambda x: x.sum(0), (16384, 64), 1),
        (lambda x: x.argmax(1), (1, 128_256), 1),
        (lambda x: x.argmax(1), (16, 50_257), 1),
        (lambda x: f.group_norm(x, 4), (1, 16, 256, 256), 1.5),
        (stencil, (1024, 1024), 1),
        (lambda x: x.cumsum(1), (256, 4096), 1),
        (lambda x: x.T * x.T.flip(0) + 1, (1024, 1024), 1.5),
    ],
)
def test_a_default_moves_little_more_than_it_must_and_as_estimated(function, shape, passes):
    """`passes` is how often the algorithm must move each byte, on average."""
    template = program_of(function, shape)
    knobs = next(iter(template.space))
    launches = counts_of(template, knobs)
    moved = SECTOR_BYTES * sum(each.read + each.written for each in launches)
    estimated = sum(each.cost.l2_traffic for each in template.tallies(knobs))
    assert 1 <= moved / template.workload.touched_bytes <= 1.3 * passes
    assert 1 / 1.3 < estimated / moved < 1.3
    assert max(each.most_loads for each in launches) <= 300


def test_a_stencil_reads_its_tile_once_with_a_halo():
    template, x = program_of(stencil, (600, 500)), torch.randn(600, 500)
    knobs = {**next(iter(template.space)), "tile0_0": 32, "tile0_1": 64, "depth0": 16}
    (launch,) = counts_of(template, knobs)
    assert launch.passes and launch.read * SECTOR_BYTES < 1.3 * x.nbytes
    assert_close(run_on_gpu(template, knobs, [x.numpy()]), stencil(x.double()).numpy().ravel())


def test_padding_ends_the_bank_conflicts_of_a_transposition():
    template = program_of(lambda x, y: x.T + y, (256, 256), (256, 256))
    staged = {"threads0": 256, "tile0_0": 32, "tile0_1": 32, "depth0": 16, "along0": 1}
    staged = {**next(iter(template.space)), **staged, "columns0": 1, "rows0": 1}
    (plain,), (padded,) = (counts_of(template, staged | {"padding0": n}) for n in (0, 1))
    assert plain.conflicts > plain.passes / 2 and padded.conflicts == 0 < padded.passes
    assert (
        template.estimate(staged | {"padding0": 0}).features["shared_traffic"]
        > 2 * (template.estimate(staged | {"padding0": 1}).features["shared_traffic"])
    )
