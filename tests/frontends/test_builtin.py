import numpy as np
import pytest
import torch
from networks import assert_close, in_float64

import fusetune
from fusetune.core.arrays import random_array
from fusetune.frontends import builtin


@pytest.mark.parametrize(
    ("name", "parameters", "kernels"),
    [
        ("mlp", 535_818, 3),
        pytest.param("resnet18", 11_689_512, 23, marks=pytest.mark.slow),
        pytest.param("resnet50", 25_557_032, 56, marks=pytest.mark.slow),
        pytest.param("mobilenet_v2", 3_504_872, 54, marks=pytest.mark.slow),
        ("bert_mini", 11_104_256, 29),
    ],
)
def test_each_model_has_its_known_size_and_matches_float64(name, parameters, kernels):
    network, module = builtin.create(name), fusetune.build(name)
    x = torch.tensor(random_array(module.inputs[0], np.random.default_rng(1)))
    (expected,) = in_float64(network, [x])
    assert sum(each.numel() for each in network.parameters()) == parameters
    assert len(module.kernels) == kernels
    assert 0.3 < expected.std() < 10
    assert_close(module(x).numpy(), expected)


def test_dlrm_matches_float64_and_is_not_saturated():
    network, module, rng = (
        builtin.create("dlrm"),
        fusetune.build("dlrm"),
        np.random.default_rng(1),
    )
    inputs = [torch.tensor(random_array(spec, rng)) for spec in module.inputs]
    (expected,) = in_float64(network, inputs)
    assert 0.01 < expected.min() < expected.max() < 0.99
    assert_close(module(*inputs).numpy(), expected)


def test_creating_a_model_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    builtin.create("mlp")
    assert torch.equal(torch.get_rng_state(), state)
