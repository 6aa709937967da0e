"""A module of format 3, which has regions, for SSE4. It is never made again."""

import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import Function, assert_close
from torch import nn

import fusetune
from fusetune.formats.manifest import open_checked

STORED = Path(__file__).parent / "module-3-regions.bin"


def branching(linear, x):
    n, y = x.shape[0], linear(x)
    return y.sum(0) if n == 1 else y.relu() if n % 2 else y.softmax(0)


def stored_network():
    network, rng = Function(branching, nn.Linear(8, 6)), np.random.RandomState(0)
    for weights in network.parameters():
        weights.data = torch.tensor(rng.normal(0, 1, weights.shape)).float()
    return network


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for SSE4")
def test_the_module_takes_any_size_of_any_region():
    network, module = stored_network(), fusetune.load(STORED)
    for n in range(1, 21):
        x = torch.randn(n, 8)
        assert_close(module(x.numpy()), network(x).detach().numpy())
    with pytest.raises(fusetune.FusetuneError, match=r"n=1\.\.20;"):
        module(np.ones((21, 8), np.float32))


def test_only_a_module_with_regions_shuts_out_the_releases_that_read_format_2():
    fusetune.build(nn.ReLU().eval(), input=["input=n"], dim={"n": "1..9"}, output="plain.so")
    branches = Function(lambda x: x + 1 if x.shape[0] > 1 else -x)
    fusetune.build(branches, input=["inputs_0=n"], dim={"n": "1..9"}, output="regions.so")
    for name, expected in ("plain.so", 2), ("regions.so", 3):
        file, manifest = open_checked(Path(name))
        file.close()
        assert manifest.format == expected
