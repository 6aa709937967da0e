"""Which kernels become one program. Each case is also compared with torch in float64."""

import json

import numpy as np
import pytest
import torch
from networks import Function, assert_close, build_and_check, fused, in_float64
from torch.nn import functional as f

import fusetune
from fusetune.cli.main import main
from fusetune.core.programs.stages import most_points
from fusetune.records.log import read_logs


def distances(x, y):
    return (x[:, None] - y[None]).square().sum(-1)


def jacobi(u):
    for _ in range(3):
        u = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def statistics(x):
    return x.mean(0), x.std(0), x.amin(0), x.amax(0), x.square().sum()


ONE_KERNEL = {
    "inlined": (lambda a, b: (a[:, None] - b).abs().sum(2), [(70, 33), (45, 33)], 1),
    "resident-row": (lambda x: x / (x.abs().sum(-1, keepdim=True) + 1), [(300, 500)], 2),
    "siblings": (statistics, [(70_000, 30)], 2),
    "reduced-tiles": (lambda x, y: distances(x, y).amin(1), [(900, 20), (70, 20)], 2),
    "kernel-sum": (lambda x, y, w: (-distances(x, y)).exp() @ w, [(90, 3), (70, 3), (70, 1)], 1),
    "stencils": (jacobi, [(500, 700)], 3),
    "scan": (lambda x: (x * x).flip(1).cumsum(1).flip(1).sqrt(), [(37, 301)], 1),
    "factors": (
        lambda x, b, d: (x[..., None] * b[:, None] * d).sum((1, 2)),
        [(20, 30, 40), (30, 16), (40, 16)],
        2,
    ),
}


@pytest.mark.parametrize("case", ONE_KERNEL)
def test_it_is_one_kernel(case):
    function, shapes, stages = ONE_KERNEL[case]
    (call,) = fused(Function(function), *map(torch.randn, shapes), programs=True).calls
    assert len(call.workload.family.program()) == stages
    assert [k.template for k in build_and_check(Function(function), *shapes).kernels] == [
        "cpu.program"
    ]


def test_programs_can_be_turned_off():
    function, shapes, _ = ONE_KERNEL["resident-row"]
    assert len(build_and_check(Function(function), *shapes, no_fuse="programs").kernels) > 1


def test_a_product_of_three_never_has_loops_over_all_of_their_axes():
    function, shapes, _ = ONE_KERNEL["factors"]
    (call,) = fused(Function(function), *map(torch.randn, shapes), programs=True).calls
    assert [len(each.inner) for each in call.workload.family.program()] == [1, 1]


def test_a_difference_is_not_multiplied_out():
    x = 1000 + 0.01 * torch.randn(40, 64)
    (expected,) = in_float64(Function(distances), [x, x])
    assert_close(fusetune.build(Function(distances), (x, x))(x, x).numpy(), expected, 1e-5)


def test_a_variance_of_one_pass_keeps_its_digits():
    x = 1e4 + torch.randn(100_000, 3)
    x[0] = -1e4
    (expected,) = in_float64(Function(lambda x: x.var(0)), [x])
    module = fusetune.build(Function(lambda x: (x.var(0), x.amax(0))), x)
    assert [kernel.template for kernel in module.kernels] == ["cpu.program"]
    assert_close(module(x)[0].numpy(), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_wrap_in_one_kernel(dtype):
    network = Function(lambda x: ((x * 3 + 1) * x - 2) // 7 + (x >> 2) % 5)
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, (7, 99), dtype=dtype)
    module = fusetune.build(network, x)
    assert len(module.kernels) == 1 and torch.equal(module(x), network(x))


def test_a_gather_and_its_weights_go_into_a_scatter():
    def messages(x, source, target, w):
        return torch.zeros_like(x).index_add(0, target, x[source] * w[:, None]).relu()

    inputs = torch.randn(50, 70), *torch.randint(50, (2, 9000)), torch.randn(9000)
    graph = fused(Function(messages), *inputs, programs=True)
    assert max(each.size for call in graph.calls for each in call.workload.outputs) <= 9000
    (expected,) = in_float64(Function(messages), inputs)
    assert_close(fusetune.build(Function(messages), inputs)(*inputs).numpy(), expected)


def test_a_loss_computes_only_the_logarithms_that_it_picks():
    inputs = torch.randn(64, 3000), torch.randint(3000, (64,))
    graph = fused(Function(f.cross_entropy), *inputs, programs=True)
    stages = [stage for call in graph.calls for stage in call.workload.family.program()]
    assert max(most_points(each.kept) for each in stages) <= 64
    (expected,) = in_float64(Function(f.cross_entropy), inputs)
    assert_close(fusetune.build(Function(f.cross_entropy), inputs)(*inputs).numpy(), expected)


def test_the_key_is_the_same_however_the_program_is_spelled():
    def turned(y, x):
        difference = x.T[:, :, None] - y.T[:, None]
        return (difference * difference).sum(0)

    x, y = torch.randn(30, 20), torch.randn(40, 20)
    (first,) = fused(Function(distances), x, y, programs=True).calls
    (second,) = fused(Function(turned), y, x, programs=True).calls
    assert first.workload == second.workload and second.inputs == first.inputs[::-1]


def test_a_weight_is_never_written_into_a_program(tmp_path):
    network = Function(lambda w, x: (x[:, None] * w - x).abs().sum(-1), torch.full((8,), 0.4321))
    fusetune.tune(network, torch.randn(5, 8), trials=1, log="log.jsonl")
    assert {each.template for each in read_logs([tmp_path / "log.jsonl"])} == {"cpu.program"}
    assert "0.432" not in (tmp_path / "log.jsonl").read_text()


def test_explain_says_why_each_two_kernels_stay_apart(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x):\n        y = x.sin()\n"
        "        return y, y.sort(1).values.sum(0)\n"
        "net = Net().eval()"
    )
    assert main(["explain", "net.py:net", "--input", "x=30,40", "--target", "cpu", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    reasons = [each["reason"] for each in data["refused"] if each["fusion"] == "programs"]
    assert len(reasons) == len(data["kernels"]) - 1
    assert "an output of the model" in reasons[0] and "order is no part of a program" in reasons[1]


def weighted(x, v):
    return (x.softmax(-1) * v).sum(-1)


CHAINS = {
    "logsumexp": lambda x, v: (x + v).logsumexp(-1),
    "weighted": weighted,
    "columns": lambda x, v: (x.T * v[:, None]).logsumexp(0),
}


@pytest.mark.parametrize("case", CHAINS)
def test_a_long_row_is_read_once_for_its_maximum_and_its_sums(case):
    network, x, v = Function(CHAINS[case]), 9 * torch.randn(7, 1 << 20), torch.rand(1 << 20) + 1
    (call,) = fused(network, x, v, programs=True).calls
    assert "rescaled" in {each.op for each in call.workload.family.program()[-1].reductions}
    x[1], x[2], x[3, :-5] = torch.linspace(900, 901, 1 << 20), -torch.inf, -torch.inf
    x[4, 777], x[5, 777], x[6] = torch.inf, torch.nan, -1e38
    (expected,) = in_float64(network, [x, v])
    actual = fusetune.build(network, (x, v))(x, v).numpy()
    np.testing.assert_allclose(actual, expected, 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_that_is_computed_twice_is_rounded_alike(dtype):
    network = Function(lambda x, v: x * v - (x * v).amax(1, keepdim=True))
    inputs = 1e20 * torch.randn(7, 643, dtype=dtype), torch.rand(643, dtype=dtype)
    assert torch.equal(fusetune.build(network, inputs)(*inputs), network(*inputs))


def test_an_output_that_is_read_again_shares_its_kernel():
    def step(p, g, m):
        m = 0.9 * m + 0.1 * g
        return p - m / (g.abs() + 1), m

    assert len(build_and_check(Function(step), *[(300_001,)] * 3).kernels) == 1


BORDERS = {
    "periodic": lambda x: x.roll((1, -3), (0, 1)) - x.roll(40, 1),
    "mirrored": lambda x: f.pad(x[None], (5, 21, 1, 2), "reflect").square(),
    "clamped": lambda x: f.pad(x[None], (20, 2, 0, 3), "replicate").square(),
}


@pytest.mark.parametrize("case", BORDERS)
def test_a_border_that_repeats_the_inside_needs_no_table(case):
    (call,) = fused(Function(BORDERS[case]), torch.randn(37, 150), programs=True).calls
    assert len(call.inputs) == 1
    build_and_check(Function(BORDERS[case]), (37, 150))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_searches_and_running_extremes_are_programs(dtype):
    def network(x, wanted):
        found = (torch.searchsorted(x.sort().values, wanted, right=each) for each in (True, False))
        return *found, *x.cummax(1), *x.cummin(0)

    x, wanted = (4 * torch.randn(2, 19, 70)).round().to(dtype)
    module = fusetune.build(Function(network), (x, wanted))
    assert {each.template for each in module.kernels} == {"cpu.order", "cpu.program"}
    if dtype.is_floating_point:
        x[3, 5] = wanted[4, 6] = torch.nan
    for actual, expected in zip(module(x, wanted), network(x, wanted), strict=True):
        np.testing.assert_array_equal(actual, expected)
