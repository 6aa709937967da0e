"""ONNX as tools save it: out of order, in half precision, and after ONNX Runtime's optimisers."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from networks import randn
from onnx_graphs import SLOW_ON_A_GPU, assert_outputs, by_onnx_runtime, checked, parsed
from torch.nn import functional

import fusetune
from fusetune import FusetuneError


def test_nodes_may_come_in_any_order():
    lines = """
        flag = Greater(x, w)
        any = ReduceMax<keepdims = 0>(x)
        late = Exp(x)
        is_high = Greater(any, limit)
        a = If(is_high) <
            then_branch = yes () => (float[3] c) { b = Neg(late) c = Mul(b, x) },
            else_branch = no () => (float[3] d) { d = Where(flag, x, w) }>
        Y = local.Twice(a)
    """
    cases = [{"x": randn(3) + shift} for shift in (9, -1)]
    model = parsed(lines, cases[0], {"w": randn(3, seed=1), "limit": np.float32(2)})
    header = '<domain: "local", opset_import: ["": 18]>'
    model.functions.append(
        onnx.parser.parse_function(header + "Twice (p) => (r) { q = Softsign(p) r = Add(q, q) }")
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    expected = [by_onnx_runtime(model, each) for each in cases]
    for body in (model.graph.node[4].attribute[0].g, model.functions[0], model.graph):
        body.node.reverse()
    module = fusetune.build(model, threads=1)
    for inputs, wanted in zip(cases, expected, strict=True):
        assert_outputs(module, inputs, wanted)


def test_a_cycle_is_named():
    model = parsed("Y = Neg(a) a = Add(x, b) b = Relu(a)", {"x": randn(3)})
    with pytest.raises(FusetuneError, match="cycle: Add at node 'a' depends on its own result"):
        fusetune.build(model)


@pytest.mark.parametrize(
    ("dtype", "large"), [(np.float16, 300), (ml_dtypes.bfloat16, 1.8428e19)], ids=["fp16", "bf16"]
)
def test_half_precision_is_rounded_before_a_jump(dtype, large):
    lines = """
        sum = Add(x, small)
        GREW = Greater(sum, x)
        square = Mul(x, x)
        wide = Cast<to = 1>(square)
        OVERFLOWS = IsInf(wide)
        scaled = Mul(y, third)
        REST = Mod<fmod = 1>(scaled, small)
        PRODUCT = MatMul(y, w)
        active = ms.Gelu(y)
        more = Add(active, small)
        STAYS = Equal(more, active)
    """
    x, y = np.array([large, 1e-3, 64, -0.01], dtype), (randn(8) * 50).astype(dtype)
    small, third, w = (np.array(each, dtype) for each in (0.01, 1 / 3, randn(8, 5)))
    model = parsed(lines, {"x": x, "y": y}, {"small": small, "third": third, "w": w})
    outputs = fusetune.build(model, {"x": x, "y": y}, threads=1).run({"x": x, "y": y})
    with np.errstate(over="ignore"):
        assert outputs["GREW"].tolist() == (x + small > x).tolist() == [False, True, False, True]
        assert outputs["OVERFLOWS"].tolist() == np.isinf(x * x).tolist()
    assert outputs["REST"].tolist() == np.fmod(y * third, small).tolist()
    assert outputs["STAYS"][y > 32].all() and not outputs["STAYS"].all()
    assert outputs["PRODUCT"].dtype == dtype
    np.testing.assert_allclose(
        outputs["PRODUCT"].astype(float), y.astype(float) @ w.astype(float), 1e-2
    )


WEIGHTS = {
    **{name: randn(8, seed=i) for i, name in enumerate(("gain", "shift", "bias"))},
    "filters": randn(8, 8, 3, 3) / 8,
    "matrix": randn(8, 8),
    "qkv": randn(8, 24) / 3,
    "qkv_bias": randn(24),
    "table": randn(9, 8),
    "places": randn(9, 8, seed=1),
    "cos": np.cos(randn(16, 2)),
    "sin": np.sin(randn(16, 2)),
}
INPUTS = {
    "x": randn(2, 5, 8),
    "other": randn(2, 5, 8, seed=1),
    "image": randn(2, 8, 3, 4, seed=2),
    "rows": randn(3, 8, seed=3),
    "ids": np.int32([[1, 8, 0, 3, 3], [2, 2, 7, 0, 0]]),
    "mask": np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
}


@pytest.mark.parametrize("target", SLOW_ON_A_GPU)
def test_the_operators_of_optimised_models(target):
    lines = """
        A = ms.FusedConv<activation = "Clip", activation_params = [-0.5, 1.0], pads = [1, 1, 1, 1]>(
            image, filters, bias, image)
        B = ms.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2, transB = 1>(
            rows, matrix, bias)
        C = ms.FusedMatMul<alpha = 0.5, transB = 1, transBatchA = 1, transBatchB = 1>(x, other)
        a = ms.BiasGelu(x, bias)
        b = ms.FastGelu(a, shift)
        c = ms.QuickGelu(b)
        D = ms.Gelu(c)
        E, "", "", F = ms.SkipLayerNormalization<epsilon = 0.1>(x, other, gain, shift, bias)
        d = ms.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, other, gain)
        G = SimplifiedLayerNormalization(d, shift)
        e, LENGTHS = ms.EmbedLayerNormalization(ids, ids, table, places, places, gain, shift, mask)
        H = ms.Attention<num_heads = 2>(e, qkv, qkv_bias, LENGTHS)
    """
    checked(parsed(lines, INPUTS, WEIGHTS), INPUTS, target=target)


@pytest.mark.slow
def test_the_forms_of_attention_in_optimised_models():
    lines = """
        A, PRESENT = ms.Attention<num_heads = 2, unidirectional = 1>(x, qkv, qkv_bias, long, past)
        B = ms.Attention<num_heads = 2, qkv_hidden_sizes = [6, 6, 12], scale = 0.3>(
            x, qkv, qkv_bias, spans, "", scores)
        C = ms.Attention<num_heads = 2, mask_filter_value = -2.0>(x, qkv, qkv_bias, square)
        D = ms.MultiHeadAttention<num_heads = 2>(x, other, other, qkv_bias, mask, scores)
        E, K, V = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(
            x, other, x, "", "", "", keys, values)
        F = ms.MultiHeadAttention<num_heads = 2>(x, keys, values, qkv_bias)
        I = ms.Attention<num_heads = 2, unidirectional = 1, mask_filter_value = -3.4028234e38>(
            x, qkv, qkv_bias, spans)
        G = ms.RotaryEmbedding(x, i3, cos, sin)
        at = Cast<to = 7>(ids)
        H = ms.RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 4>(
            x, at, cos, sin)
    """
    past = randn(2, 2, 2, 3, 4)
    inputs = INPUTS | {"past": past, "keys": past[0], "values": past[1]}
    inputs |= {"scores": randn(1, 2, 5, 5), "spans": np.int32([5, 4, 0, 2])}
    inputs["long"] = np.int32([[1] * 8, [0, 0, *[1] * 6]])
    inputs["square"] = np.int32(randn(2, 5, 5) > 0)
    checked(parsed(lines, inputs, WEIGHTS), inputs)


@pytest.mark.parametrize(("new", "past", "lasts"), [(5, 0, [4, 4]), (1, 6, [6, 3]), (3, 2, [4])])
def test_grouped_query_attention(new, past, lasts):
    lines = """
        Y, K, V = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
            q, k, v, keys, values, lasts, total, cos, sin)
        Z, k2, v2 = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, local_window_size = 2>(
            q, k, v, keys, values, lasts, total)
    """
    batch = len(lasts)
    inputs = {
        n: randn(batch, new, w, seed=w + ord(n)) for n, w in (("q", 64), ("k", 32), ("v", 32))
    }
    inputs |= {n: randn(batch, 2, past, 16, seed=len(n)) for n in ("keys", "values")}
    inputs["lasts"] = np.int32(lasts)
    weights = {"total": np.int32(new + past), "cos": randn(9, 8), "sin": randn(9, 8, seed=1)}
    checked(parsed(lines, inputs, weights), inputs)


def test_operators_that_onnx_runtime_has_only_for_a_gpu():
    lines = """
        A = ms.GroupNorm<groups = 2, activation = 1>(pixels, gain, shift)
        B, SUM = ms.SkipGroupNorm<groups = 4, activation = 0>(pixels, gain, shift, skip, bias)
        added = ms.BiasAdd(x, bias, other)
        C = ms.BiasSplitGelu(added, shift)
        D = ms.NhwcConv<pads = [1, 0, 1, 2]>(pixels, filters_last)
        E = ms.MultiHeadAttention<num_heads = 2>(packed)
        F = ms.GemmFastGelu(x, matrix, bias)
        G = ms.BiasSoftmax<axis = 2, is_inner_broadcast = 0>(x, bias)
    """
    inputs = {"pixels": randn(2, 3, 4, 8), "skip": randn(2, 8), "packed": randn(2, 5, 2, 3, 4)}
    inputs |= {name: INPUTS[name] for name in ("x", "other")}
    weights = WEIGHTS | {"filters_last": WEIGHTS["filters"].transpose(0, 2, 3, 1)}
    t = {name: torch.tensor(x) for name, x in (inputs | weights).items()}

    def norm(x, groups):
        return functional.group_norm(x.movedim(-1, 1), groups, t["gain"], t["shift"]).movedim(1, -1)

    total = t["pixels"] + t["skip"][:, None, None] + t["bias"]
    values, gates = (t["x"] + t["bias"] + t["other"] + t["shift"]).chunk(2, -1)
    padded = functional.pad(t["pixels"].movedim(-1, 1), (0, 2, 1, 1))
    attended = functional.scaled_dot_product_attention(*t["packed"].permute(3, 0, 2, 1, 4))
    expected = [
        *(functional.silu(norm(t["pixels"], 2)), norm(total, 4), total),
        values * functional.gelu(gates),
        functional.conv2d(padded, t["filters"]).movedim(1, -1),
        attended.transpose(1, 2).flatten(2),
        functional.gelu(t["x"] @ t["matrix"] + t["bias"], approximate="tanh"),
        (t["x"] + t["bias"]).softmax(-1),
    ]
    module = fusetune.build(parsed(lines, inputs, weights), threads=1)
    assert_outputs(module, inputs, [each.numpy() for each in expected])


def test_a_model_saved_in_blocks_for_one_processor_says_how_to_save_it():
    model = parsed("Y = com.microsoft.nchwc.ReorderInput(image)", INPUTS)
    with pytest.raises(FusetuneError, match=r"save it again with .*ORT_ENABLE_EXTENDED"):
        fusetune.build(model)


def test_a_model_that_the_session_has_optimised():
    lines = """
        features = Conv(image, filters, bias)
        active = Relu(features)
        flat = Flatten(active)
        product = Gemm<transB = 1>(flat, dense)
        Y = Tanh(product)
    """
    inputs, options = {"image": INPUTS["image"]}, onnxruntime.SessionOptions()
    model = parsed(lines, inputs, WEIGHTS | {"dense": randn(3, 16) / 4})
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "saved.onnx"
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert {"FusedConv", "FusedGemm"} <= {n.op_type for n in onnx.load("saved.onnx").graph.node}
    assert_outputs(fusetune.build("saved.onnx", threads=1), inputs, by_onnx_runtime(model, inputs))
