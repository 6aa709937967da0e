"""The templates that use wgmma, against torch in float64: by that instruction, and by mma.sync."""

import random
from dataclasses import replace

import pytest
import torch
from networks import Function, assert_close, channels_last, fused, in_float64
from random_workloads import Kernel, activation, attention, product, size
from torch import nn
from torch.nn import functional as f

import fusetune
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.core.precision import BRAIN_FLOAT, HALF
from fusetune.measure.measurer import Candidate, Measurer
from fusetune.records.log import append_records
from fusetune.records.record import Record, Timing
from fusetune.schedules.cuda import tensor_maps
from fusetune.schedules.cuda.templates.matmul import TensorGemm
from fusetune.schedules.cuda.templates.pipelined_attention import PipelinedAttention
from fusetune.schedules.cuda.templates.warpgroup_gemm import WarpgroupGemm
from fusetune.search.task import make_tasks
from fusetune.system import driver

pytestmark = pytest.mark.gpu
AMPERE, HOPPER = GPU_ARCHITECTURES["sm_80"], GPU_ARCHITECTURES["sm_90"]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("shapes")))


def deep_matmul(rng, seed):
    """Its steps can be split, and its left side can have a tensor map."""
    rows, columns, depth = size(rng, 300) + 65, size(rng, 200) + 1, 256 * rng.randint(1, 2)
    depth -= rng.choice([0, 8, 56])
    last, layer = activation(rng), nn.Linear(depth, columns)
    function = Function(lambda m, x, skip: last(m(x[:, 8:])) + skip, layer)
    return function, [(rows, 8 + depth), (rows, columns)]


def wide_convolution(rng, seed):
    """The same, with whole lines of channels and a square window."""
    taps, stride, dilation = rng.choice([1, 2, 3]), rng.randint(1, 2), rng.randint(1, 2)
    channels = {1: 256, 2: 64, 3: 128}[taps]
    conv = nn.Conv2d(channels, size(rng, 100) + 1, taps, stride, rng.randint(0, 2), dilation)
    sides = [stride * rng.randint(7, 11) for _ in range(2)]
    return channels_last(lambda conv, x: conv(x).relu(), conv), [(3, *sides, channels)]


def few_features(rng, seed):
    return attention(rng, seed + rng.randrange(3))


def usual_heads(rng, seed):
    """In the layout that a merged projection gives, with a padding mask or a causal one."""
    tokens, head = size(rng, 200) + 65, rng.choice([64, 80, 128, 256])

    def attend(qkv, *mask):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return f.scaled_dot_product_attention(q, k, v, *mask, is_causal=not mask).transpose(1, 2)

    return Function(attend), [(1, tokens, 3, 2, head), *[(1, 1, 1, tokens)] * rng.randrange(2)]


def needs(gpu):
    if driver.local_gpu().capability < gpu.capability:
        pytest.skip(f"this is no GPU of {gpu.isa} or newer")


@pytest.fixture
def check(request, monkeypatch):
    """Give a function that runs a schedule from its cubin, and from its PTX."""
    here = driver.local_gpu()
    # Only Blackwell's drivers have the fault that keeps small tensors from having maps.
    if here.capability == HOPPER.capability:
        monkeypatch.setattr(tensor_maps, "_FEWEST_BYTES", 0)

    def run(kernel, template, knobs):
        needs(template.device)
        kernel.check(template, knobs)
        # A real driver reads this variable only once: set it for a second run of the tests.
        if "Emulated" in here.model and template.device.capability == HOPPER.capability:
            with monkeypatch.context() as patch:
                patch.setenv("CUDA_FORCE_PTX_JIT", "1")
                kernel.check(template, knobs)

    return run


def hopper(rng):
    """With few multiprocessors a small product has a persistent grid, and with many a split."""
    is_exclusive = driver.local_gpu().capability == HOPPER.capability and rng.random() < 0.5
    return replace(HOPPER, multiprocessors=rng.choice([1, 2, 132]), is_exclusive=is_exclusive)


def evenly(rng, space, *names):
    """Draw these knobs first, so that a value with few schedules is as likely as one with many."""
    points = list(space)
    for name in names:
        value = rng.choice(sorted({each[name] for each in points}))
        points = [each for each in points if each[name] == value]
    return rng.choice(points)


@pytest.mark.parametrize("make", [product, deep_matmul, wide_convolution])
def test_random_products(make, seed, check, request):
    rng = random.Random(f"{make.__name__} {seed}")
    narrow = 0.6 if make is product else 0.9
    kernel = Kernel(rng, *make(rng, seed), [HALF, BRAIN_FLOAT][seed % 2], narrow=narrow)
    for _ in range(request.config.getoption("schedules") // 2):
        template = WarpgroupGemm(kernel.workload, hopper(rng))
        check(kernel, template, evenly(rng, template.space, "loads", "split", "persistent", "rows"))


@pytest.mark.slow
@pytest.mark.parametrize("make", [deep_matmul, wide_convolution])
@pytest.mark.parametrize(
    ("loads", "split", "persistent"),
    [(loads, split, 0) for loads in range(3) for split in (1, 2)] + [(1, 1, 1), (2, 1, 1)],
)
def test_each_way_of_loading(make, loads, split, persistent, check):
    rng = random.Random(f"{make.__name__} {loads} {split} {persistent}")
    kernel = Kernel(rng, *make(rng, 0), rng.choice([HALF, BRAIN_FLOAT]), narrow=1)
    template = WarpgroupGemm(
        kernel.workload, replace(HOPPER, multiprocessors=1 if persistent else 132)
    )
    wanted = {"loads": loads, "split": split, "persistent": persistent}
    check(kernel, template, rng.choice([k for k in template.space if k | wanted == k]))


@pytest.mark.parametrize("make", [few_features, usual_heads])
def test_random_attention(make, seed, check, request):
    rng = random.Random(f"{make.__name__} {seed}")
    kernel = Kernel(rng, *make(rng, seed), [HALF, BRAIN_FLOAT][seed % 2], narrow=0.8)
    for number in range(seed, seed + request.config.getoption("schedules") // 2):
        gpu = AMPERE if number % 3 == 2 else hopper(rng)
        template = PipelinedAttention(kernel.workload, gpu)
        check(kernel, template, evenly(rng, template.space, "groups", "keys"))


def test_weights_in_int8_are_converted_on_their_way(monkeypatch):
    needs(HOPPER)
    monkeypatch.setattr(TensorGemm, "computes", ())
    network, x = nn.Linear(200, 70).eval(), torch.randn(90, 200)
    module = fusetune.build(network, x, target="cuda:sm_90", precision="fp16", quantize="int8")
    assert [each.template for each in module.kernels] == [WarpgroupGemm.name]
    assert_close(module(x).numpy(), in_float64(network, [x])[0], 2e-2)


def test_a_module_with_tensor_maps_and_clusters_is_measured_and_replayed(tmp_path):
    if (here := driver.local_gpu()).capability != HOPPER.capability:
        pytest.skip("only Hopper has these templates")
    network = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 40)).half().eval()
    x = torch.randn(260, 256).half()
    tasks = make_tasks([fused(network, x, precision="fp16", narrow_types=["float16"])], here)
    wanted = {"loads": 2, "split": 2}
    schedules = [next(s for s in task.schedules if s.knobs | wanted == s.knobs) for task in tasks]
    with Measurer() as measurer:
        (trial,) = measurer.measure([Candidate(tasks[0].function, schedules[0])])
    assert isinstance(trial.outcome, Timing), trial.detail
    about = ((s.template.workload, here, s.template.name, 1, s.knobs) for s in schedules)
    append_records(tmp_path / "own.jsonl", [Record(*each, trial.outcome) for each in about])
    module = fusetune.build(network, x, precision="fp16", records="own.jsonl")
    assert [each.knobs for each in module.kernels] == [each.knobs for each in schedules]
    assert_close(module(-x).double().numpy(), in_float64(network, [-x])[0], 2e-3)


LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    "value",
    [
        LOWEST,
        torch.nan,
        *(pytest.param(v, marks=pytest.mark.slow) for v in (-torch.inf, torch.inf)),
    ],
)
def test_extreme_scores_give_what_torch_gives(value):
    """A row with only such scores, a row that starts with them, and one that has a single one."""
    needs(AMPERE)
    inputs = [*torch.randn(3, 2, 150, 32), torch.zeros(150, 150)]
    inputs[3][1], inputs[3][2, :130], inputs[3][3, 140] = value, value, value
    network = Function(lambda q, k, v, mask: (q @ k.mT / 8 + mask).softmax(-1) @ v)
    module = fusetune.build(network, [*inputs[:3], torch.randn(150, 150)], precision="fp16")
    assert [each.template for each in module.kernels] == [PipelinedAttention.name]
    torch.testing.assert_close(module(*inputs), network(*inputs), atol=5e-3, rtol=0, equal_nan=True)
