"""torch.compile: whole models, options, modes, gradients and errors."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compiling import Twins, built, compiled  # noqa: F401
from networks import Function, assert_close, batch_norm, in_float64, needs
from torch import nn

import fusetune
from fusetune import FusetuneError
from fusetune.frontends import builtin
from fusetune.frontends.torch.converters.operators import CONVERTERS
from fusetune.records.log import read_logs

# ruff: noqa: F811


def around_a_gap(linear, x):
    """Two parts, of which only the first has a layer."""
    y = linear(x)
    return (y + torch.rand_like(y)).tanh()


def test_a_compiled_model_follows_its_shapes_and_its_weights(tmp_path):
    network = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.GELU()).eval()
    model = compiled(network, options={"output": tmp_path / "m.so"})

    def check(rows):
        x = torch.randn(rows, 6)
        assert_close(model(x).detach().numpy(), in_float64(network, [x])[0])

    with torch.enable_grad():
        check(2)
        check(3)
        network[0].weight.data.mul_(2)
        check(3)
        x = torch.randn(3, 6)
        assert_close(fusetune.load(tmp_path / "m.so")(x).numpy(), in_float64(network, [x])[0])
        with pytest.raises(FusetuneError, match="no gradients"):
            model(x).sum().backward()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"bugdet": 1}}, "no option 'bugdet'"),
        ({"options": {"freeze": "no"}}, "True or False"),
        ({"options": {"precision": "fp8"}}, "one of fp32, "),
        ({"options": {"log": "absent.jsonl"}}, "absent.jsonl"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ],
)
def test_a_bad_option_is_an_error_and_no_reason_to_run_in_torch(settings, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x * 2, **settings)(torch.randn(3))


def test_reduce_overhead_builds_with_no_search(built):
    Twins(lambda x: x.sin() * 2, mode="reduce-overhead").check(torch.randn(5))
    assert len(built) == 1
    assert not Path("cache/fusetune/records.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs"])
def test_max_autotune_searches(mode):
    Twins(nn.Linear(64, 32), mode=mode).check(torch.randn(8, 64))
    assert read_logs([Path("cache/fusetune/records.jsonl")])


@pytest.mark.slow
def test_the_parts_share_the_trials_and_other_weights_cause_no_second_search(tmp_path):
    log = tmp_path / "log.jsonl"
    twins = Twins(Function(around_a_gap, nn.Linear(64, 64)), options={"trials": 8, "log": log})
    twins.check(torch.randn(32, 64))
    records = log.read_text()
    assert 0 < len(read_logs([log])) <= 8 + 2
    twins.change(lambda model: model.layers[0].weight.mul_(2))
    twins.check(torch.randn(32, 64))
    assert log.read_text() == records


def test_each_part_has_a_file_and_is_quantised_if_it_has_layers(tmp_path):
    linear, x = nn.Linear(64, 64), torch.randn(2, 64)
    options = {"output": tmp_path / "m.so", "quantize": "int8"}
    with pytest.warns(UserWarning, match="rand_like"):
        compiled(Function(around_a_gap, linear), options=options)(x)
    first, second = (fusetune.load(tmp_path / name) for name in ("m.so", "m-2.so"))
    assert 1e-5 < (first(x) - linear(x)).abs().max() < 3e-2
    torch.testing.assert_close(second(x, x), (2 * x).tanh())


@pytest.mark.parametrize(
    "name", ["mlp", *(pytest.param(n, marks=pytest.mark.slow) for n in ("resnet18", "bert_mini"))]
)
def test_a_model_is_one_module_with_the_kernels_that_build_gives(name, built):
    network, direct = builtin.create(name), fusetune.build(name, threads=1)
    draw = {"float32": torch.randn, "int64": lambda shape: torch.randint(2, shape)}
    twins = Twins(network, 1e-3).check(*(draw[s.dtype](s.shape) for s in direct.inputs))
    assert not twins.warnings
    _, module = built
    assert [each.name for each in module.kernels] == [each.name for each in direct.kernels]


@pytest.mark.slow
def test_a_decoder_is_one_module(built):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
    llama = LlamaModel(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)).eval()
    network = Function(lambda m, ids, mask: m(ids, mask, use_cache=False)[0], llama)
    mask = (torch.arange(6) < torch.tensor([[6], [4]])).long()
    assert not Twins(network).check(torch.randint(50, (2, 6)), mask).warnings
    assert len(built) == 1
    assert sum("attention" in kernel.name for kernel in built[0].kernels) == 2


@pytest.mark.parametrize("variant", ["plain", pytest.param("norm first", marks=pytest.mark.slow)])
@needs("torch", "2.13")
def test_an_encoder_has_eagers_zeros_in_its_padding(variant, built):
    settings = {"norm_first": True, "activation": "gelu"} if variant == "norm first" else {}
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **settings)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), enable_nested_tensor=not settings)
    twins = Twins(Function(lambda m, x, mask: m(x, src_key_padding_mask=mask), encoder))
    at_the_ends = torch.arange(5) >= torch.tensor([[5], [3]])
    twins.check(torch.randn(2, 5, 8), at_the_ends).check(torch.randn(2, 5, 8), at_the_ends.flip(1))
    assert (len(built), twins.warnings) == (1, [])


def test_a_result_can_be_changed_in_place_after_a_graph_break_with_gradients_on():
    def forward(linear, x):
        y = linear(x)
        torch._dynamo.graph_break()
        return y.relu_()

    with torch.enable_grad():
        twins = Twins(Function(forward, nn.Linear(4, 4))).check(torch.randn(3, 4))
        with pytest.raises(FusetuneError, match="no gradients"):
            twins.compiled(torch.randn(3, 4)).add_(1).sum().backward()


def test_a_write_into_a_tensor_with_a_history_cannot_be_differentiated():
    with torch.enable_grad():
        x = torch.randn(3, requires_grad=True) * 2
        compiled(lambda x: x.fill_(1).shape)(x)
        with pytest.raises(FusetuneError, match="no gradients"):
            x.sum().backward()


def test_a_bad_index_raises_eagers_error_on_any_call(built):
    twins = Twins(Function(lambda table, ids: table(ids + 1) * 2, nn.Embedding(7, 3)))
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range"):
            twins.compiled(torch.tensor([1, 6]))
        twins.check(torch.tensor([5, 0]))
    assert (len(built), twins.warnings) == (1, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_wrong_module_is_not_used_though_it_is_right_on_zeros(dtype, built, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "sin", CONVERTERS["tanh"])
    twins = Twins(lambda x: x.sin() + 1)
    twins.check(torch.zeros(9, dtype=dtype)).check(torch.arange(9, dtype=dtype))
    (warning,) = twins.warnings
    assert "aten.sin" in warning
    assert "disagrees" in warning
    assert not built


def test_threads_share_one_build(built):
    network = nn.Sequential(nn.Linear(8, 8), batch_norm(8, nn.BatchNorm1d)).eval()
    model, start = compiled(network, dynamic=True), threading.Barrier(4)
    # Dynamo itself would make a graph for each thread that finds none.
    model(torch.randn(5, 8))

    def calls(x):
        start.wait()
        with torch.no_grad():
            return [model(x) for _ in range(20)]

    # So many rows are beyond the first range.
    inputs = torch.randn(4, 700, 8).unbind()
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(calls, inputs), strict=True):
            torch.testing.assert_close(torch.stack(results), network(x).expand(20, 700, 8))
    assert len(built) == 2
