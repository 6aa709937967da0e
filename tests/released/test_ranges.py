"""Modules of format 2 with ranges, for SSE4 and for sm_90. They are never made again."""

import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import Function, assert_close
from torch import nn

import fusetune
from fusetune.system import driver

HERE = Path(__file__).parent


def stored_network():
    network = Function(
        lambda table, linear, ids: linear(table(ids)).softmax(1)[:, ::2],
        nn.Embedding(11, 8),
        nn.Linear(8, 6),
    )
    # This generator's stream is the one that NumPy keeps for good.
    rng = np.random.RandomState(0)
    for weights in network.parameters():
        weights.data = torch.tensor(rng.normal(0, 1, weights.shape)).float()
    return network


def check(name):
    network, module = stored_network(), fusetune.load(HERE / name)
    for shape in (3, 61), (1, 1), (2, 18):
        ids = torch.randint(11, shape)
        assert_close(module(ids.numpy()), network(ids).detach().numpy())
    with pytest.raises(fusetune.FusetuneError, match=r"n=1\.\.64"):
        module(np.ones((1, 65), np.int64))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for SSE4")
def test_the_cpu_module_takes_any_size_in_its_ranges():
    check("module-2-ranges.bin")


@pytest.mark.gpu
def test_the_gpu_module_takes_any_size_in_its_ranges():
    if driver.local_gpu().isa != "sm_90":
        pytest.skip("it is for sm_90")
    check("module-2-ranges-cuda.bin")
