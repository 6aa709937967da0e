"""A GPU module of each format, for sm_90, as a release wrote it. They are never made again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cuda_streams import upload
from networks import Function, assert_close, in_float64
from torch import nn

import fusetune
from fusetune.system import driver

HERE = Path(__file__).parent
FORMAT_1 = HERE / "module-1-cuda.bin"
pytestmark = pytest.mark.gpu


def stored_network():
    """`ids` index a table as they are, and `shift` leads to indices that the module computes."""

    def forward(table, linear, ids, shift):
        return linear(table(ids)).relu(), table(shift + 2)

    network = Function(forward, nn.Embedding(11, 8), nn.Linear(8, 6))
    # This generator's stream is the one that NumPy keeps for good.
    rng = np.random.RandomState(0)
    for weights in network.parameters():
        weights.data = torch.tensor(rng.normal(0, 1, weights.shape)).float()
    return network, (torch.tensor([10, 0, 4, 4, 7]), torch.tensor([8, 1]))


@pytest.mark.parametrize("name", ["module-1-cuda.bin", "module-2-cuda.bin"])
def test_the_module_computes_and_checks_its_indices(name):
    if driver.local_gpu().isa != "sm_90":
        pytest.skip("they are for sm_90")
    (network, inputs), module = stored_network(), fusetune.load(HERE / name)
    ids, shift = (each.numpy() for each in inputs)

    def on_gpu(*arrays):
        outputs = module(*map(upload, arrays))
        return [each.numpy() for each in outputs]

    for call in (module, on_gpu):
        for wrong in ((ids + 1, shift), (ids, shift + 1)):
            with pytest.raises(fusetune.FusetuneError, match=r"must lie from -?\d+ to 10"):
                call(*wrong)
        for actual, expected in zip(call(ids, shift), in_float64(network, inputs), strict=True):
            assert_close(actual, expected)
