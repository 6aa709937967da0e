"""Random torch models whose sizes are rounded, clamped and branched on, at every size."""

import math
import random
from functools import reduce
from itertools import product

import pytest
import torch
from networks import TARGETS, Function, assert_close
from torch.nn import functional as f

import fusetune


def sliced(rng):
    start, step = rng.choice([0, 0, 1, 3, -5, -17]), rng.choice([1, 1, 2, 3])
    stop = rng.choice([None, None, 9, 24, -2])
    return f"x[..., {start}:{stop}:{step}]"


def padded(rng):
    frame = rng.choice([2, 4, 5, 8])
    return rng.choice(
        [
            f"f.pad(x, ({rng.randint(0, 3)}, {rng.randint(0, 3)}))",
            f"f.pad(x, (0, -n % {frame})).unflatten(-1, (-1, {frame})).sum(-1)",
            f"f.pad(x, (0, max({frame * 3} - n, 0)))",
            "torch.cat([x[..., :1], x[..., 1:] - x[..., :-1]], -1)",
        ]
    )


def strided(rng):
    window, stride, ceil = rng.randint(1, 3), rng.randint(1, 3), rng.random() < 0.5
    pool = rng.choice(["max_pool1d", "avg_pool1d"])
    return rng.choice(
        [
            f"f.{pool}(f.pad(x, (1, 1)), {window}, {stride}, ceil_mode={ceil})",
            f"f.conv1d(x.flatten(0, 1)[:, None], taps.to(x.dtype), None, {stride}, 1)"
            ".view(2, x.shape[1], -1)",
        ]
    )


def resized(rng):
    count = rng.choice([rng.randint(2, 9), "(n + 2) // 3", "2 * n", "n + 3"])
    extent = rng.choice([f"size={count}", f"scale_factor={rng.choice([1.3, 1.5, 2.0, 2.6])}"])
    return rng.choice(
        [
            f"f.adaptive_{rng.choice(['avg', 'max'])}_pool1d(x, {count})",
            f"f.interpolate(x, {extent}, mode='{rng.choice(['nearest', 'nearest-exact'])}')",
            f"f.interpolate(x, {extent}, mode='linear', align_corners={rng.random() < 0.5})",
            f"f.interpolate(x[None], (m, {count}), mode='bicubic')[0]",
        ]
    )


def fraction(rng):
    share, divisor = rng.choice([0.66, 0.45, 0.29, 0.5, 160 / 441]), rng.randint(2, 7)
    length = rng.choice(
        [f"int({share} * n) + 1", f"math.ceil(n * {share})", f"n - n // {divisor}", "(n + 1) // 2"]
    )
    return rng.choice([f"x[..., : {length}]", f"x[..., -({length}) :]", f"x * ({length})"])


def scalar(rng):
    return rng.choice(
        [
            "x / math.sqrt(n)",
            "x - x.mean(-1, keepdim=True)",
            f"x + n % {rng.randint(2, 5)}",
            f"x * min(n, {rng.randint(3, 20)})",
            "x + torch.arange(n) / 8",
            f"x.roll({rng.randint(1, 6)}, -1)",
            "x.flip(-1).cumsum(-1)",
        ]
    )


def branch(rng):
    size = rng.randint(1, 40)
    test = rng.choice(
        [f"n == {size}", f"n > {size}", "n % 2", "n == 1", f"len(x[0, 0]) < {size}", "m > 2"]
    )
    return f"x.sin() if {test} else x.tanh() + {rng.randint(0, 1)}"


def drawn(seed):
    """Return the lines of a model, and its ranges. In each line, x has the shape (2, m, n)."""
    rng = random.Random(seed)
    kinds = rng.choices(
        [sliced, padded, strided, resized, fraction, scalar, branch], k=rng.randint(1, 3)
    )
    low = rng.choice([1, 1, 2, 7])
    ranges = {"n": range(low, low + rng.choice([15, 31, 47, 58]) + 1)}
    ranges |= {"m": range(1, 6)} if rng.random() < 0.25 else {}
    return [kind(rng) for kind in kinds], ranges


def network_of(lines):
    names = {"torch": torch, "f": f, "math": math, "taps": torch.randn(1, 1, 3)}
    steps = [eval(f"lambda x, m, n: {line}", names) for line in lines]

    def step(x, function):
        return function(x, x.shape[1], x.shape[2]) if x.shape[2] else x.new_ones(2, x.shape[1], 1)

    return Function(lambda x: reduce(step, steps, x).tanh())


def check(lines, ranges):
    print(ranges, *lines, sep="\n")
    network, rows = network_of(lines), ranges.get("m", [3])
    dim = {name: f"{sizes[0]}..{sizes[-1]}" for name, sizes in ranges.items()}
    shape = f"inputs_0=2,{'m' if 'm' in ranges else 3},n"
    module = fusetune.build(network, input=shape, dim=dim)
    for m, n in product(rows, ranges["n"]):
        # What lies beside the input would show in the results.
        x = torch.full((2 * m * n + 64,), torch.nan)[32:-32].normal_().view(2, m, n)
        assert_close(module(x.numpy()), network(x.double()).numpy(), 1e-4)
    return module


def test_random_models_are_right_at_every_size(request):
    first = request.config.getoption("seed")
    for seed in range(first, first + request.config.getoption("graphs") // 8):
        check(*drawn(seed))


def test_a_start_is_clamped_although_the_length_stays():
    check(["x[..., -5::3]"], {"n": range(4, 12)})


def test_an_adaptive_max_pool_may_have_a_count_that_follows_the_sizes():
    lines = ["f.adaptive_max_pool1d(x, n + 3)", "f.adaptive_max_pool2d(x, (None, (n + 2) // 3))"]
    assert len(check(lines, {"n": range(4, 30)}).variants) <= 2


def test_an_output_may_be_empty():
    network = Function(lambda x: x[:, 3:].tanh())
    module = fusetune.build(network, input="inputs_0=m,n", dim=["m=1..5", "n=3..9"])
    for x in torch.randn(2, 3), torch.randn(5, 4):
        torch.testing.assert_close(module(x), network(x))


def test_padding_to_whole_frames_is_one_region():
    lines = ["f.pad(x, (0, -n % 32)).unflatten(-1, (-1, 32)).sum(-1)"]
    assert len(check(lines, {"n": range(33, 257)}).variants) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_each_side_of_a_branch_has_its_own_variant(target):
    network = Function(lambda x: x[:4].relu() if x.shape[0] == 1000 else x[:4].tanh())
    module = fusetune.build(network, input="inputs_0=n,3", dim="n=3..2048", target=target)
    assert len(module.variants) == 4
    for length in 3, 4, 999, 1000, 1001:
        x = torch.randn(length, 3)
        assert_close(module(x.numpy()), network(x).numpy())


@pytest.mark.parametrize("target", TARGETS)
def test_loops_that_tvm_cannot_fuse_are_still_scheduled(target):
    network = Function(lambda x: f.pad(x, (0, 0, 2, 24)))
    module = fusetune.build(network, input="inputs_0=1,3,h,4", dim="h=12..25", target=target)
    x = torch.randn(1, 3, 17, 4)
    assert_close(module(x.numpy()), network(x).numpy())
