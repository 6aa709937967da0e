"""Quantised ONNX in the forms that people save, against ONNX Runtime on the very file."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from networks import randn
from onnx_graphs import SLOW_ON_A_GPU, TARGETS, by_onnx_runtime, checked, parsed
from quantized_models import convnet, deep_mlp, images, quantized, random_inputs, relative_error

import fusetune
from fusetune.system import host

# On a processor with no VNNI, ONNX Runtime is right only with such weights.
SMALL = {"reduce_range": True}
FORMS = {
    "qdq": ("QDQ", {"per_channel": True, **SMALL}),
    "qdq-signed": ("QDQ", {"activations": "int8"}),
    "qdq-unsigned-weights": ("QDQ", {"weights": "uint8", "per_channel": True}),
    "qoperator": ("QOperator", {"per_channel": True, **SMALL}),
    "qoperator-signed": ("QOperator", {"activations": "int8", **SMALL}),
    "dynamic": ("dynamic", {"weights": "uint8"}),
}


def agrees(module, model, inputs, tolerance=2e-2):
    (actual,), (expected,) = module.run(inputs).values(), by_onnx_runtime(model, inputs)
    assert relative_error(actual, expected) < tolerance


def templates(module):
    return [kernel.template.partition(".")[2] for kernel in module.kernels]


@pytest.mark.parametrize("target", SLOW_ON_A_GPU)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_computes_in_integers(form, target):
    kind, options = FORMS[form]
    model = quantized(convnet(), kind, **options)
    module = fusetune.build(model, target=target)
    agrees(module, model, random_inputs(model, 1))
    products = [k for k in module.kernels if {"conv2d", "matmul"} & set(k.ops)]
    assert len(products) == 5 and all("integer" in each.template for each in products)


@pytest.mark.parametrize("target", TARGETS)
def test_tensors_stay_in_bytes_between_kernels(target):
    model = quantized(convnet(), "QDQ", per_channel=True, **SMALL)
    module = fusetune.build(model, target=target)
    agrees(module, model, random_inputs(model, 1))
    (residual,) = (k for k in module.kernels if k.ops.count("quantize") == 2 and "add" in k.ops[3:])
    assert residual.ops[0] == "conv2d"
    # The input's quantiser, five layers, two pools, and the output's dequantiser.
    assert len(module.kernels) == 9
    pixels = 2 * 16 * (18 * 18 + 9 * 9)
    assert next(k for k in module.kernels if "max_pool2d" in k.ops).traffic_bytes == pixels


@pytest.mark.parametrize("activations", ["uint16", "int16"])
def test_sixteen_bits_keep_their_weights_in_bytes(activations, tmp_path):
    model = quantized(
        deep_mlp(0, 2, 256), "QDQ", activations, extra_options={"UseQDQContribOps": True}
    )
    module = fusetune.build(model, output="model.so")
    agrees(module, model, random_inputs(model, 1), 1e-3)
    assert (tmp_path / "model.so").stat().st_size < 2 * 5 * 256 * 256


def test_equal_layers_share_a_kernel_whatever_their_scales():
    module = fusetune.build(quantized(deep_mlp(0, 6), "QDQ"))
    assert len({k.name for k in module.kernels if "matmul" in k.ops}) <= 5


def test_without_the_fusion_it_computes_the_same_in_floats():
    model = quantized(convnet(), "QDQ", **SMALL)
    module = fusetune.build(model, no_fuse="integers")
    agrees(module, model, random_inputs(model, 1))
    assert not any("integer" in each for each in templates(module))


@pytest.mark.parametrize("target", SLOW_ON_A_GPU)
@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_ranges_of_sizes(form, target):
    kind, options = FORMS[form]
    model, rng = quantized(convnet(), kind, **options), np.random.default_rng(0)
    del model.graph.value_info[:]
    axes = model.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_param, axes[3].dim_param = "batch", "width"
    model.graph.output[0].type.tensor_type.ClearField("shape")
    module = fusetune.build(model, dim={"batch": "1..6", "width": "3..40"}, target=target)
    for batch, width in [(1, 3), (5, 18), (3, 17)]:
        agrees(module, model, {"x": images(rng, batch, 18)[..., :width].copy()}, 4e-2)
    assert "integer_depthwise" in templates(module)


LEVELS = {
    "s": np.float32(0.031),
    "t": np.float32(0.047),
    "u": np.float32(0.011),
    "z": np.uint8(121),
    "o": np.uint8(7),
    "p": np.uint8(0),
}
BYTES = np.random.default_rng(0).integers(0, 256, (2, 2, 5, 6, 8)).astype(np.uint8)
OPERATORS = {
    "add": "Y = ms.QLinearAdd(a, s, z, b, t, o, t, z)",
    "mul": "Y = ms.QLinearMul(a, s, z, b, u, o, t, z)",
    "sigmoid": "Y = ms.QLinearSigmoid(a, s, z, u, o)",
    "leaky": "Y = ms.QLinearLeakyRelu<alpha = 0.2>(a, s, z, t, z)",
    "softmax": "Y = ms.QLinearSoftmax<axis = -1, opset = 18>(a, s, z, u, p)",
    "concat": "Y = ms.QLinearConcat<axis = 1>(t, z, a, s, z, b, t, z)",
    "pool": "Y = ms.QLinearAveragePool<kernel_shape = [3, 3], pads = [1, 0, 0, 1]>(a, s, z, t, z)",
    "where": "c = Greater(a, b) Y = ms.QLinearWhere(c, a, s, z, b, t, o, t, z)",
}


@pytest.mark.parametrize("name", OPERATORS)
def test_microsofts_operators_are_within_a_step(name):
    inputs = {"a": BYTES[0], "b": BYTES[1]}
    model = parsed(OPERATORS[name], inputs, LEVELS)
    (actual,), (expected,) = (
        fusetune.build(model).run(inputs).values(),
        by_onnx_runtime(model, inputs),
    )
    steps = np.abs(actual.astype(int) - expected)
    assert actual.dtype == expected.dtype and steps.max() <= 1
    # Its softmax looks rounded exponentials up in a table.
    assert steps.mean() < (0.15 if name == "softmax" else 0.01)


def test_the_operators_of_an_optimised_transformer():
    rng = np.random.default_rng(0)
    weights = {
        **{
            name: rng.integers(-64, 64, (16, n)).astype(np.int8)
            for name, n in (("qkv", 48), ("w", 16))
        },
        "table": BYTES.reshape(-1, 16),
        "row": BYTES.reshape(-1, 16)[3],
        "bias": randn(48),
        "shift": randn(16),
        "tiny": np.float32(0.004),
        "none": np.int8(0),
        **LEVELS,
    }
    lines = """
        e, m = ms.QEmbedLayerNormalization(
            ids, "", table, table, "", row, row, mask, s, t, "", u, u, z, z, "", o, z)
        q, scale, zero = DynamicQuantizeLinear(e)
        a = ms.QAttention<num_heads = 2>(q, qkv, bias, scale, tiny, m, zero, none)
        b = ms.DynamicQuantizeMatMul(a, w, tiny, none, shift)
        c = ms.MatMulIntegerToFloat(q, w, scale, tiny, zero, none, shift)
        Y = Add(b, c)
    """
    inputs = {
        "ids": rng.integers(0, 50, (2, 9), np.int32),
        "mask": np.int32(np.arange(9) < [[9], [5]]),
    }
    model = parsed(lines, inputs, weights)
    module = fusetune.build(model, inputs)
    agrees(module, model, inputs, 5e-3)
    assert templates(module).count("integer_matmul") == 3


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, True), (4, False), (8, True)])
def test_matmul_n_bits(bits, has_zeros):
    rng, x = np.random.default_rng(0), randn(3, 80)
    weights = {
        "w": rng.integers(0, 256, (10, 3, 32 * bits // 8)).astype(np.uint8),
        "scales": randn(30),
        "zeros": rng.integers(0, 256, 10 * -(-3 * bits // 8)).astype(np.uint8),
    }
    attributes = f"K = 80, N = 10, bits = {bits}, block_size = 32"
    line = f"Y = ms.MatMulNBits<{attributes}>(x, w, scales{', zeros' * has_zeros})"
    module = checked(parsed(line, {"x": x}, weights), {"x": x})
    # That attribute lets ONNX Runtime round the input, which must not fail the module.
    rounding = parsed(line.replace("K =", "accuracy_level = 4, K ="), {"x": x}, weights)
    np.testing.assert_array_equal(fusetune.build(rounding, threads=1)(x), module(x))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("bits", "block", "rows"), [(4, 32, 1), (4, 128, 40), (2, 64, 3)])
def test_matmul_n_bits_keeps_five_bits_a_weight(bits, block, rows, target, tmp_path):
    rng, x, blocks = np.random.default_rng(0), randn(rows, 1024), 1024 // block
    weights = {
        "w": rng.integers(0, 256, (2048, blocks, block * bits // 8)).astype(np.uint8),
        "scales": randn(2048 * blocks),
        "zeros": rng.integers(0, 256, 2048 * blocks * bits // 8).astype(np.uint8),
    }
    attributes = f"K = 1024, N = 2048, bits = {bits}, block_size = {block}"
    model = parsed(f"Y = ms.MatMulNBits<{attributes}>(x, w, scales, zeros)", {"x": x}, weights)
    module = fusetune.build(model, target=target, output=tmp_path / "module.so")
    agrees(module, model, {"x": x}, 1e-5)
    assert (tmp_path / "module.so").stat().st_size < 1024 * 2048 * 5 / 8 + 500_000


@pytest.mark.parametrize("target", TARGETS)
def test_scales_by_axis_and_by_block_round_as_onnx_runtime_does(target):
    # Quarters make ties, which must go to the even integer.
    x = np.float32(np.rint(randn(4, 6) * 40) / 4)
    weights = {
        "rows": np.float32([0.5, 0.25, 0.1, 1]),
        "odd": np.int8([3, -8, 0, 127]),
        "blocks": np.float32(np.abs(randn(4, 2)) / 9),
        "half": np.float32(0.5),
        "one": np.uint8(1),
    }
    lines = f"""
        A = QuantizeLinear<axis = 0>(x, rows, odd)
        B = DequantizeLinear<axis = 0>(A, rows, odd)
        C = QuantizeLinear<block_size = 3, output_dtype = {onnx.TensorProto.INT16}>(x, blocks)
        D = DequantizeLinear<block_size = 3>(C, blocks)
        E = QuantizeLinear(x, half, one)
        F = QuantizeLinear<output_dtype = {onnx.TensorProto.UINT16}>(x, half)
    """
    checked(parsed(lines, {"x": x}, weights, 21), {"x": x}, target=target)


def test_weights_with_scales_along_the_depth_stay_right():
    x, integers = randn(3, 8), BYTES.reshape(-1, 8)[:8].view(np.int8)
    lines = """
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis = 0>(w, scales) Y = MatMul(a, b)
    """
    checked(parsed(lines, {"x": x}, {"w": integers, "scales": randn(8), **LEVELS}), {"x": x})


def test_an_embedding_stays_in_bytes(tmp_path):
    ids, table = np.int64([[5, 1999, 0]]), np.resize(BYTES, (2000, 128))
    lines = "floats = DequantizeLinear(table, s, z) Y = Gather(floats, ids)"
    checked(parsed(lines, {"ids": ids}, {"table": table, **LEVELS}), {"ids": ids}).save("model.so")
    assert (tmp_path / "model.so").stat().st_size < 1.3 * table.size


@pytest.mark.filterwarnings("ignore:nothing was run")
def test_only_a_module_with_integers_needs_dot_products(monkeypatch):
    widest = next((isa for isa in host.instruction_sets() if isa in ("avx512", "avx2")), None)
    if widest is None:
        pytest.skip("it needs AVX2")
    name = {"avx512": "avx512-vnni", "avx2": "avx-vnni"}[widest]
    fusetune.build(deep_mlp(0, 1), target=f"cpu:{name}", output="floats.so")
    fusetune.build(quantized(deep_mlp(0, 1), "QDQ"), target=f"cpu:{name}", output="bytes.so")
    monkeypatch.setattr(host, "instruction_sets", lambda: [widest])
    assert f", {widest}, " in fusetune.load("floats.so").device
    with pytest.raises(fusetune.FusetuneError, match=f"needs the {name} instruction set"):
        fusetune.load("bytes.so")


@pytest.mark.parametrize("name", ["int4", "uint2", "float8_e4m3fn", "float8_e5m2"])
def test_types_of_a_byte_or_less_go_in_and_out(name):
    dtype, x = np.dtype(getattr(ml_dtypes, name)), 4 * randn(5, 7)
    limits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(dtype)
    steps = np.clip(
        x * 2 if "float" in name else np.rint(x * 2), float(limits.min), float(limits.max)
    )
    inputs, weights = (
        {"x": x, "q": steps.astype(dtype)},
        {"s": np.float32(0.5), "z": np.zeros((), dtype)},
    )
    model = parsed("Q = QuantizeLinear(x, s, z) Y = DequantizeLinear(q, s, z)", inputs, weights, 25)
    model.graph.output[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    integers, floats = fusetune.build(model)(**inputs)
    assert integers.dtype == dtype
    np.testing.assert_array_equal(integers.astype(float), inputs["q"].astype(float))
    np.testing.assert_array_equal(floats, inputs["q"].astype(float) / 2)


def test_an_input_of_zeros_gets_the_scale_one():
    model = parsed("Q, S, Z = DynamicQuantizeLinear(x)", {"x": (x := randn(3, 4))})
    checked(model, {"x": x}, {"x": 0 * x}, {"x": -np.abs(x)})
