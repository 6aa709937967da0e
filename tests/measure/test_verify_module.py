import numpy as np
import pytest
import torch
import tvm
from networks import Function, randn
from torch import nn
from tvm.script import tirx as tir

import fusetune
from fusetune import FusetuneError
from fusetune.schedules.cpu.templates.matmul import Matmul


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


def test_a_module_that_needs_more_than_the_runtime_is_not_written(tmp_path):
    """This process has the function, as it has TVM's own sorts."""
    tvm.register_global_func("only.here", lambda *_: 0, override=True)

    @tir.prim_func(s_tir=True)
    def function(x: tir.Buffer((4,), "float32"), y: tir.Buffer((4,), "float32")):
        tir.call_packed("only.here")
        for i in range(4):
            y[i] = x[i]

    with pytest.raises(FusetuneError, match=r"only the runtime: .*only\.here"):
        fusetune.build(function, output="net.so")
    assert not (tmp_path / "net.so").exists()


def test_a_reference_that_is_only_rounding_noise_does_not_refuse_the_model():
    network = Function(lambda x: (x - x.mean(-1, keepdim=True)).mean(-1))
    with pytest.warns(UserWarning, match="ill-conditioned"):
        module = fusetune.build(network, randn(16, 100))
    assert np.abs(module(randn(16, 100, seed=1))).max() < 1e-6


def test_a_check_that_proves_nothing_says_so():
    with pytest.warns(UserWarning, match="all zero or not finite"):
        fusetune.build(Function(lambda x: (-x.abs()).relu()), randn(4))


def test_a_half_precision_source_that_strays_from_its_exact_result_is_named():
    network, x = Function(lambda x: (x + 64) - 64), torch.randn(100).bfloat16()
    with pytest.warns(UserWarning, match="agrees with the model in float32.* not with torch in"):
        module = fusetune.build(network, x)
    torch.testing.assert_close(module(x), x)


@pytest.mark.usefixtures("weights_off_by_a_percent")
def test_a_wrong_module_of_half_precision_agrees_with_neither_reference():
    network = Function(lambda a, x: a(x), nn.Linear(8, 8).half())
    with pytest.raises(FusetuneError, match="disagrees with torch"):
        fusetune.build(network, torch.randn(8, 8).half(), tolerance=2e-3)
