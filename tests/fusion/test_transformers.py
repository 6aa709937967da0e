"""The kernels that a layer of a Hugging Face model takes."""

import pytest
import torch
import transformers
from networks import Function, assert_close, fused, in_float64

import fusetune
from fusetune.backends.targets import resolve_device
from fusetune.schedules.registry import families_on

SIZES = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 4}
LAYER = ["matmul", "attention", "matmul", "matmul", "matmul"]


def model(name, *arguments):
    extra = {} if name == "Bert" else {"num_key_value_heads": 2, "use_cache": False}
    config = getattr(transformers, f"{name}Config")(num_hidden_layers=2, **SIZES, **extra)
    network = getattr(transformers, f"{name}Model")(config)
    # As initialised, biases are 0 and scores so small that positions hardly count.
    for each in network.parameters():
        each.data.normal_(0, 0.3)
    return Function(lambda m, *x: m(**dict(zip(arguments, x, strict=True)))[0], network)


def inputs():
    """The second row is padded on the left, and its positions start after that."""
    mask = (torch.arange(11) >= torch.tensor([[0], [3]])).long()
    return torch.randint(50, (2, 11)), mask, (mask.cumsum(1) - 1).clamp(min=0)


def between_attentions(graph):
    workloads = [call.workload for call in graph.calls]
    first, second = (i for i, each in enumerate(workloads) if each.family.name == "attention")
    return workloads[first:second]


@pytest.mark.parametrize("name", ["Llama", pytest.param("Qwen2", marks=pytest.mark.slow), "Bert"])
def test_a_layer_takes_seven_kernels(name):
    network, given = model(name, "input_ids", "attention_mask"), inputs()[:2]
    for target, precision in (("cpu", "fp32"), ("cuda:sm_90", "fp16")):
        own = {"families": families_on(resolve_device(target, None)), "is_for_gpu": target != "cpu"}
        layer = between_attentions(fused(network, *given, precision=precision, **own))
        norm = "program" if target == "cpu" else "rows"
        assert sorted(each.family.name for each in layer) == sorted([*LAYER, norm, norm])
        assert layer[0].family.causal == (None if name == "Bert" else 0)
        assert all(each.size == 22 for each in layer[0].operands[3:])


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])]
)
@pytest.mark.parametrize(
    ("name", "count"), [("Qwen2", 3), pytest.param("Llama", 1, marks=pytest.mark.slow)]
)
def test_a_decoder_is_right_in_those_kernels(name, count, target):
    network = model(name, *("input_ids", "attention_mask", "position_ids")[:count])
    given = inputs()[:count]
    module = fusetune.build(network, given, target=target)
    first, second = (i for i, each in enumerate(module.kernels) if "attention" in each.ops)
    assert second - first == len(LAYER) + 2
    assert_close(module(*given).numpy(), in_float64(network, given)[0])
