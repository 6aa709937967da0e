"""Seeded random graphs of views, anchors and elementwise operators, against torch in float64."""

import math
import random

import pytest
import torch
from networks import Function, build_and_check
from torch.nn import functional as f

SHAPE = (2, 6, 4, 6)


def reshape(rng, x, others, weight):
    sizes, rest = [], x.numel()
    for _ in range(3):
        sizes.append(rng.choice([n for n in range(1, 7) if rest % n == 0]))
        rest //= sizes[-1]
    return x.reshape(*sizes, rest)


def cut(rng, x, others, weight):
    axis = rng.randrange(4)
    kept = slice(rng.randrange(x.shape[axis]) // 2, None, rng.choice([1, 2]))
    return x[(slice(None),) * axis + (kept,)]


def combine(rng, x, others, weight):
    partner = rng.choice([y for y in others if y.shape == x.shape])
    return rng.choice([torch.add, torch.sub, torch.maximum])(x, partner)


def depthwise(rng, x, others, weight):
    return f.conv2d(x, weight(x.shape[1], 1, 3, 3), padding=1, groups=x.shape[1])


STEPS = [
    reshape,
    cut,
    combine,
    combine,
    depthwise,
    lambda rng, x, others, weight: x.permute(rng.sample(range(4), 4)),
    lambda rng, x, others, weight: x.permute(rng.sample(range(4), 4)),
    lambda rng, x, others, weight: x + weight(*(rng.choice([1, n]) for n in x.shape)),
    lambda rng, x, others, weight: rng.choice([torch.relu, torch.tanh])(x),
    lambda rng, x, others, weight: x @ weight(x.shape[-1], rng.choice([3, 4, 18])),
    lambda rng, x, others, weight: f.conv2d(x, weight(8, x.shape[1], 3, 3), padding=1),
    lambda rng, x, others, weight: f.conv2d(x, weight(6, x.shape[1], 1, 1), stride=2),
    lambda rng, x, others, weight: f.max_pool2d(x, 3, 1, 1),
    lambda rng, x, others, weight: x.softmax(rng.randrange(4)),
    lambda rng, x, others, weight: x.sum(rng.randrange(4), keepdim=True),
    lambda rng, x, others, weight: torch.cat([x, x], rng.randrange(4)),
]


def random_graph(seed):
    def forward(pool, x):
        rng, values = random.Random(seed), [x]

        def weight(*shape):
            start = rng.randrange(100)
            return pool[start : start + math.prod(shape)].view(shape) / math.sqrt(max(shape))

        for _ in range(10):
            source = values[-1] if rng.random() < 0.8 else rng.choice(values)
            values.append(rng.choice(STEPS)(rng, source, values, weight))
        return values[-1], rng.choice(values)

    return Function(forward, torch.randn(200_000))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("graphs")))


@pytest.mark.filterwarnings("ignore:output .* all zero")
def test_a_random_graph_matches_float64(seed):
    assert build_and_check(random_graph(seed), SHAPE).kernels
