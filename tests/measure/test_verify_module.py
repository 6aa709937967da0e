import numpy as np
import pytest
import torch
from networks import Function, randn
from torch import nn

import fusetune
from fusetune import FusetuneError
from fusetune.schedules.cpu.matmul import Matmul


@pytest.fixture
def weights_off_by_a_percent(monkeypatch):
    pack = Matmul.pack
    monkeypatch.setattr(Matmul, "pack", lambda *args: pack(*args) * np.float32(1.01))


@pytest.mark.usefixtures("weights_off_by_a_percent")
def test_a_module_that_disagrees_is_not_written_even_if_the_example_is_zeros(tmp_path):
    (tmp_path / "net.so").write_text("the earlier module")
    network = nn.Linear(8, 8, bias=False).eval()
    with pytest.raises(FusetuneError, match=r"disagrees with torch: .* error is 1\.0e-02"):
        fusetune.build(network, torch.zeros(2, 8), output="net.so")
    assert (tmp_path / "net.so").read_text() == "the earlier module"

    fusetune.build(network, torch.zeros(2, 8), output="net.so", tolerance=0.02)
    assert fusetune.load("net.so").outputs[0].shape == (2, 8)


def test_a_reference_that_is_only_rounding_noise_does_not_refuse_the_model():
    network = Function(lambda x: (x - x.mean(-1, keepdim=True)).mean(-1))
    with pytest.warns(UserWarning, match="ill-conditioned"):
        module = fusetune.build(network, randn(16, 100))
    assert np.abs(module(randn(16, 100, seed=1))).max() < 1e-6


def test_a_check_that_proves_nothing_says_so():
    with pytest.warns(UserWarning, match="all zero or not finite"):
        fusetune.build(Function(lambda x: (-x.abs()).relu()), randn(4))
