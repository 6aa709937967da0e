"""One graph for each fusion, at sizes that no tile divides: its numbers, and its kernels."""

import math

import pytest
import torch
from networks import Function, batch_norm, build_and_check, fused
from torch import nn
from torch.nn import functional as f
from transformer_layers import rotary_attention

from fusetune.frontends import builtin
from fusetune.fusion.options import FUSIONS

IMAGE = (1, 7, 9, 11)
cat = torch.cat


def conv():
    return nn.Conv2d(7, 7, 3, padding=1)


def norm(width):
    layer = nn.LayerNorm(width)
    layer.weight.data.normal_(), layer.bias.data.normal_()
    return layer


def heads(x):
    return x.view(1, 13, 3, 10).transpose(1, 2)


def rotary(x, cos, sin):
    turned = heads(x)
    return turned * cos + cat([-turned[..., 5:], turned[..., :5]], -1) * sin


def self_attention(q, k, v, mix, x, mask):
    scores = heads(q(x)) @ heads(k(x)).mT * 10**-0.5 + mask
    return mix((scores.softmax(-1) @ heads(v(x))).transpose(1, 2).flatten(2)) + x


def spelled_out_norm(x, scale):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt() * scale


def linears(*sizes):
    return [nn.Linear(*each) for each in sizes]


# name: (function, its layers, its inputs' shapes, the kernels that it takes)
CASES = {
    "linear-relu": (lambda m, x: m(x).relu(), lambda: linears((29, 43)), [(13, 29)], 1),
    "matmul-add": (lambda a, b, c: a @ b + c, list, [(13, 29), (29, 43), (13, 43)], 1),
    "conv-relu": (lambda c, x: c(x).relu(), lambda: [conv()], [IMAGE], 1),
    "conv-norm-relu": (lambda c, n, x: n(c(x)).relu(), lambda: [conv(), batch_norm(7)], [IMAGE], 1),
    "conv-norm-residual": (
        lambda c, n, x, y: (n(c(x)) + y).relu(),
        lambda: [conv(), batch_norm(7)],
        [IMAGE] * 2,
        1,
    ),
    "padded-conv": (lambda c, x: c(f.pad(x, (0, 1, 2, 0))), lambda: [conv()], [IMAGE], 1),
    "norm-relu": (lambda n, x: n(x).relu(), lambda: [batch_norm(7)], [IMAGE], 1),
    "broadcasts": (lambda a, b, c: (a * b + c).relu(), list, [(13, 43), (13, 1), (43,)], 1),
    "tree": (lambda a, b: a.exp() * b.tanh() + (a - b).abs(), list, [(13, 43)] * 2, 1),
    "selection": (lambda a, b: torch.where((a > 0) & ~(b < a), a, b * 2), list, [(13, 43)] * 2, 1),
    "truth": (lambda a: (a > 0).float() * 3, list, [(13, 43)], 1),
    "resize-relu": (lambda x: f.interpolate(x, scale_factor=(2, 3)).relu(), list, [IMAGE], 1),
    "batch-region": (lambda x: cat([each.relu() for each in x.split(1)]), list, [(5, 7, 9, 3)], 1),
    "transposes-cancel": (
        lambda n, x: n(x.permute(1, 2, 0).permute(2, 0, 1)[None].transpose(0, 1)),
        lambda: [norm(29)],
        [(3, 13, 29)],
        1,
    ),
    "axis-chain": (
        lambda m, x: m(x[None].view(1, 29, 13).mT[0]),
        lambda: linears((29, 43)),
        [(377,)],
        1,
    ),
    "two-consumers": (
        lambda m, x: (x.T.softmax(-1), m(x.T)),
        lambda: linears((29, 43)),
        [(29, 13)],
        2,
    ),
    "cache-append": (
        lambda past, x: cat([past, heads(x)], 2),
        list,
        [(1, 3, 11, 10), (1, 13, 30)],
        1,
    ),
    "rotary": (rotary, list, [(1, 13, 30), (13, 10), (13, 10)], 1),
    "masked-softmax": (
        lambda x, m: (x.transpose(0, 1) * 0.125 + m).softmax(-1),
        list,
        [(13, 3, 43), (1, 13, 43)],
        1,
    ),
    "slice-broadcast": (lambda x: x.T[2:3].expand(5, 29), list, [(29, 13)], 1),
    "slice-into-matmul": (lambda m, x: m(x[:, 3:32]), lambda: linears((29, 43)), [(13, 91)], 1),
    "matmul-into-transpose": (
        lambda m, x: heads(m(x)),
        lambda: linears((29, 30)),
        [(1, 13, 29)],
        1,
    ),
    "matmuls-into-concat": (
        lambda a, b, x, y: cat([a(x).relu(), b(y)], 1),
        lambda: linears((29, 43), (61, 7)),
        [(13, 29), (13, 61)],
        1,
    ),
    "convs-into-concat": (
        lambda a, b, x, y: cat([a(x).relu(), b(y).sigmoid()], 1),
        lambda: [conv(), conv()],
        [IMAGE] * 2,
        2,
    ),
    "generic-into-concat": (
        lambda x, y: cat([x.sin(), y.cumsum(0)], 1),
        list,
        [(13, 5), (13, 6)],
        2,
    ),
    "rows-into-concats": (
        lambda n, a, b, c, d, x: (
            cat([n(x), a.sum(2)], 1),
            cat([b.square().sum(2).sqrt(), c * d], 1),
        ),
        lambda: [norm(29)],
        [(13, 7, 29), (13, 3, 43), (13, 7), (13, 7), (13, 29)],
        2,
    ),
    "permuted-bmm-into-concat": (
        lambda a, b, c: cat([(a.transpose(0, 1) @ b).transpose(0, 1).reshape(13, 21), c.tanh()], 1),
        list,
        [(13, 3, 29), (3, 29, 7), (13, 43)],
        2,
    ),
    "slice-scatter": (
        lambda a, b, c: cat([c, cat([a[:, 1:8], b[:, 2:7]], 1).view(13, -1)], 1).tanh(),
        list,
        [(39, 29), (39, 43), (13, 43)],
        1,
    ),
    "norms-into-concat": (
        lambda p, q, r, a, b, c: cat([p(a), q(b), r(c)], 1),
        lambda: [norm(29), norm(43), norm(29)],
        [(13, 29), (13, 43), (13, 29)],
        1,
    ),
    "norms-into-two-concats": (
        lambda p, q, a, b, c, d: (cat([p(a), q(b)], 1), cat([q(c), p(d)], 1)),
        lambda: [norm(29), norm(7)],
        [(13, 29), (13, 7), (13, 7), (13, 29)],
        1,
    ),
    "split-towers": (
        lambda *args: torch.stack(
            [m(x).relu() for m, x in zip(args, args[3].chunk(3, 1), strict=False)], 1
        ),
        lambda: linears(*[(29, 43)] * 3),
        [(13, 87)],
        1,
    ),
    "deep-towers": (
        lambda a, b, x: cat([a(x[:, :29]), b(x[:, 29:])], 1),
        lambda: [
            nn.Sequential(*linears((29, 11)), nn.ReLU(), norm(11), *linears((11, 5))) for _ in "ab"
        ],
        [(13, 58)],
        3,
    ),
    "gate-and-up": (
        lambda g, u, x: f.silu(g(x)) * u(x),
        lambda: linears((29, 43), (29, 43)),
        [(13, 29)],
        1,
    ),
    "self-attention": (
        self_attention,
        lambda: linears(*[(30, 30)] * 4),
        [(1, 13, 30), (1, 1, 1, 13)],
        3,
    ),
    "rotary-attention": (
        lambda m, *x: m(*x),
        lambda: [rotary_attention(29, 16)],
        [(1, 13, 29), (13, 16), (13, 16)],
        2,
    ),
    "layer-norm": (spelled_out_norm, list, [(13, 43), (43,)], 1),
    "rms-norm": (
        lambda x, w: w * (x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3)),
        list,
        [(13, 43), (43,)],
        1,
    ),
}


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_each_fusion_is_right_and_takes_its_kernels(case, target):
    function, layers, shapes, kernels = CASES[case]
    module = build_and_check(Function(function, *layers()), *shapes, target=target)
    assert len(module.kernels) == kernels


def workloads(case, **options):
    function, layers, shapes, _ = CASES[case]
    graph = fused(Function(function, *layers()), *map(torch.randn, shapes), **options)
    return [call.workload for call in graph.calls]


def test_equal_towers_become_batches_and_others_groups():
    assert [each.family.name for each in workloads("deep-towers")] == ["matmul", "rows", "matmul"]
    assert [len(each.parts) for each in workloads("norms-into-concat")] == [3]


TURNED_OFF = {
    "batch-norm": "conv-norm-relu",
    "padding": "padded-conv",
    "resize": "resize-relu",
    "horizontal": "self-attention",
    "gates": "gate-and-up",
    "rotary": "rotary-attention",
    "concat-regions": "slice-scatter",
    "attention": "self-attention",
    "norms": "layer-norm",
    "epilogues": "linear-relu",
    "regions": "tree",
    "prologues": "masked-softmax",
    "read-maps": "slice-into-matmul",
    "write-maps": "matmul-into-transpose",
    "concat": "convs-into-concat",
    "batching": "batch-region",
    "grouping": "norms-into-concat",
}


ELSEWHERE = {
    "activations",
    "patterns",
    "casts",
    "integers",
    "programs",
    "loops",
    "hoisting",
    "cells",
    "tying",
}


@pytest.mark.parametrize("fusion", sorted(set(FUSIONS) - ELSEWHERE))
def test_each_fusion_can_be_turned_off(fusion):
    function, layers, shapes, _ = CASES[case := TURNED_OFF[fusion]]
    assert workloads(case, disabled={fusion}) != workloads(case)
    build_and_check(Function(function, *layers()), *shapes, no_fuse=fusion)


def test_with_no_fusion_each_operator_has_a_kernel():
    function, layers, shapes, _ = CASES["self-attention"]
    module = build_and_check(Function(function, *layers()), *shapes, no_fuse="all")
    computing = [[op for op in kernel.ops if op != "reshape"] for kernel in module.kernels]
    assert len(computing) > 16 and all(len(ops) == 1 for ops in computing)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x * x.sigmoid(), "silu"),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: (torch.erf(x * 0.70710678) + 1) * x * 0.5, "gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), "gelu_tanh"),
        (lambda x: 0.5 * x * (1 + torch.erf(x / 1.4)), None),
    ],
)
def test_spelled_out_activations_become_one_step(function, op):
    build_and_check(Function(function), (5, 9))
    for disabled in (set(), {"activations"}):
        (call,) = fused(Function(function), torch.randn(5, 9), disabled=disabled).calls
        steps = [step.op for step in call.workload.epilogue]
        assert steps == [op] if op and not disabled else len(steps) > 1


def copies(graph):
    """Return the buffers that some kernel does nothing but copy."""
    found = []
    for call in graph.calls:
        inputs = list(call.inputs)
        for part in call.workload.parts or [call.workload]:
            if part.family.name == "elementwise" and not part.epilogue:
                found.append(inputs[0])
            del inputs[: len(part.inputs)]
    return found


def test_dlrm_copies_nothing():
    network = builtin.create("dlrm")
    graph = fused(network, torch.randn(5, 13), torch.zeros(5, 32, dtype=torch.int64))
    assert not copies(graph) and len(graph.calls) <= 8


@pytest.mark.parametrize("nested", [False, True])
def test_a_dense_block_copies_only_the_models_input(nested):
    def block(*args):
        *layers, x = args
        features = [x]
        for layer in layers:
            joined = cat(features, 1)
            features = [joined, layer(joined)] if nested else [*features, layer(joined)]
        return cat(features, 1)

    def layers():
        for width in range(6, 26, 5):
            yield nn.Sequential(batch_norm(width), nn.ReLU(), nn.Conv2d(width, 5, 3, padding=1))

    build_and_check(network := Function(block, *layers()), (2, 6, 7, 9))
    graph = fused(network, torch.randn(2, 6, 7, 9))
    assert copies(graph) == [0] and len(graph.calls) == 1 + 2 * 4


@pytest.mark.parametrize("source", ["built-in", "torch"])
def test_a_bert_layer_takes_seven_kernels(source):
    if source == "torch":
        layer = nn.TransformerEncoderLayer(256, 4, 512, activation="gelu", batch_first=True).eval()
    else:
        layer = builtin.create("bert_mini").layers[1]
    assert len(build_and_check(layer, (2, 19, 256)).kernels) == 7
