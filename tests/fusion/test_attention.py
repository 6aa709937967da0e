"""Attention as frameworks spell it: each form is one kernel, with the framework's numbers."""

import pytest
import torch
from networks import Function, assert_close, build_and_check, fused
from torch import nn
from torch.nn import functional as f

import fusetune
from fusetune.core.families import Attention
from fusetune.measure.cases import make_cases

TOKENS = 70
FUTURE = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
LOWEST = torch.finfo(torch.float32).min


def repeated(x):
    return x[:, :2, None].expand(1, 2, 2, TOKENS, 12).reshape(1, 4, TOKENS, 12)


def flattened(q, k, v):
    scores = torch.bmm(q[0] * 0.3, k[0].mT).view(1, 4, TOKENS, TOKENS) - 1
    return torch.bmm(scores.view(4, TOKENS, TOKENS).softmax(-1), v[0])


def guarded(q, k, v):
    weights = ((q * 0.5) @ (k.mT * 0.5) + hidden(-torch.inf, -3)).softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ v


def hidden(fill, diagonal=0):
    return torch.full((TOKENS, TOKENS), fill).triu(diagonal + 1)


# name: (function of q, k and v, the workload's params)
FORMS = {
    "plain": (lambda q, k, v: f.scaled_dot_product_attention(q, k, v, scale=0.7), {}),
    "causal": (lambda *x: f.scaled_dot_product_attention(*x, is_causal=True), {"causal": 0}),
    "filled": (
        lambda q, k, v: (q @ k.mT).masked_fill(FUTURE, LOWEST).softmax(-1) @ v,
        {"causal": 0},
    ),
    "added": (
        lambda q, k, v: (q @ k.mT / 3 + hidden(-torch.inf, 5)).softmax(-1) @ v,
        {"causal": 5},
    ),
    "weakly-hidden": (lambda q, k, v: (q @ k.mT + hidden(-4.0)).softmax(-1) @ v, {}),
    "backwards": (lambda *x: f.scaled_dot_product_attention(*x, ~FUTURE.T), {}),
    "grouped-heads": (lambda q, k, v: (q @ repeated(k).mT).softmax(-1) @ repeated(v), {}),
    "capped": (lambda q, k, v: (5 * (q @ k.mT / 5).tanh()).softmax(-1) @ v, {}),
    "one-query": (lambda q, k, v: f.scaled_dot_product_attention(q[:, :, -1:], k, v), {}),
    "flattened": (flattened, {}),
    "guarded": (guarded, {"zero_rows": "nan"}),
}


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_kernel(form, target):
    (function, params), shapes = FORMS[form], [(1, 4, TOKENS, 12)] * 3
    build_and_check(Function(function), *shapes, target=target)
    (call,) = fused(Function(function), *map(torch.randn, shapes)).calls
    assert call.workload.family == Attention(**params)
    assert "causal" not in params or len(call.inputs) == 3


def test_multi_head_attention_takes_three_kernels():
    layer = nn.MultiheadAttention(24, 3, batch_first=True)
    network = Function(lambda layer, x: layer(x, x, x, need_weights=False)[0], layer)
    assert len(build_and_check(network, (2, 11, 24)).kernels) == 3


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("fixed", "causal"), [(~FUTURE, 0), (FUTURE | True, None), (FUTURE, None)])
def test_a_fixed_mask_is_taken_out_of_the_padding(fixed, causal, target):
    def attend(q, k, v, padding):
        return f.scaled_dot_product_attention(q, k, v, fixed & (padding > -0.5))

    shapes = [*[(2, 3, TOKENS, 12)] * 3, (2, 1, 1, TOKENS)]
    build_and_check(Function(attend), *shapes, target=target)
    *_, call = fused(Function(attend), *map(torch.randn, shapes)).calls
    assert call.workload.family.causal == causal
    assert [each.size for each in call.workload.operands[3:] if not each.constant] == [2 * TOKENS]


NAMED = {
    "scaled-outside": lambda q, k, v, m: f.scaled_dot_product_attention(q * 0.5, k / 3, v * 2),
    "biased": lambda q, k, v, m: f.scaled_dot_product_attention(q, k, v, m),
    "causal": lambda q, k, v, m: f.scaled_dot_product_attention(q, k, v, hidden(-torch.inf, 2)),
    "padded": lambda q, k, v, m: f.scaled_dot_product_attention(q, k, v, ~FUTURE & (m > -0.5)),
}


@pytest.mark.parametrize("form", NAMED)
def test_a_named_attention_is_one_operator_with_the_kernel_of_its_steps(form, tmp_path):
    inputs = [*torch.randn(3, 2, 3, TOKENS, 12), torch.randn(2, 1, 1, TOKENS)]
    named = fused(Function(NAMED[form]), *inputs, dump_folder=tmp_path)
    *_, last = sorted(tmp_path.glob("*.txt"))
    assert "fusetune.attention" in last.read_text() and "R.nn.softmax" not in last.read_text()
    # With a pattern, attention is spelled out and recognised again.
    unused = fusetune.Pattern("unused", lambda op, x: op.sin(x))
    spelled = fused(Function(NAMED[form]), *inputs, patterns=(unused,))
    assert [(c.workload, c.ops) for c in named.calls] == [
        (c.workload, c.ops) for c in spelled.calls
    ]
    case = make_cases(named.functions[named.calls[-1].workload])[0]
    other = make_cases(spelled.functions[spelled.calls[-1].workload])[0]
    assert_close(case.expected[0], other.expected[0])
