import gc

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import assert_close, onnx_model, randn
from onnx.helper import make_node

import fusetune
from fusetune import FusetuneError


def check(proto, inputs, **options):
    module = fusetune.build(proto, **options)
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    for actual, wanted in zip(module.run(inputs).values(), expected, strict=True):
        assert_close(actual, wanted)
    return module


@pytest.mark.parametrize("opset", [11, 18])
def test_conv_norm_and_clip_are_one_kernel_under_the_files_own_names(opset):
    weights = {"w": randn(6, 3, 3, 3), "low": np.float32(0)[...], "high": np.float32(6)[...]}
    weights |= {name: np.abs(randn(6, seed=i)) + 0.5 for i, name in enumerate("gbmv")}
    nodes = [
        make_node("Conv", ["input.1", "w"], ["c"], pads=[1, 0, 2, 1]),
        make_node("BatchNormalization", ["c", *"gbmv"], ["n"]),
        make_node("Clip", ["n", "low", "high"], ["out:0"]),
    ]
    proto = onnx_model(nodes, {"input.1": [1, 3, 7, 8]}, ["out:0"], weights, opset)
    module = check(proto, {"input.1": randn(1, 3, 7, 8)})
    assert (len(module.kernels), module.outputs[0].name) == (1, "out:0")


def test_dynamic_axes_are_fixed_by_input_and_named_without_it():
    proto = onnx_model([make_node("Relu", ["x"], ["y"])], {"x": ["batch", 4]}, ["y"])
    with pytest.raises(FusetuneError, match="--dim batch=N"):
        fusetune.build(proto)
    with pytest.raises(FusetuneError, match=r"has shape \('batch', 4\) in the model"):
        fusetune.build(proto, input="x=3,5")
    with pytest.raises(FusetuneError, match=r"no input 'z'; its inputs are \['x'\]"):
        fusetune.build(proto, input="z=3,4")
    check(proto, {"x": randn(3, 4)}, input="x=3,4")


def test_gather_counts_negative_indices_from_the_end():
    inputs = {"ids": ([4], onnx.TensorProto.INT64)}
    proto = onnx_model(
        [make_node("Gather", ["t", "ids"], ["y"])], inputs, ["y"], {"t": randn(5, 3)}
    )
    check(proto, {"ids": np.array([-5, -1, 0, 4])})


def test_every_unsupported_operator_is_listed_with_its_node():
    nodes = [
        make_node("Multinomial", ["x"], ["a"], name="first"),
        make_node("Relu", ["a"], ["b"], domain="com.example", name="custom"),
        make_node("Multinomial", ["b"], ["y"]),
    ]
    with pytest.raises(FusetuneError) as caught:
        fusetune.build(onnx_model(nodes, {"x": [2, 2]}, ["y"]))
    assert "Multinomial, at nodes 'first', 'y'" in str(caught.value)
    assert "com.example.Relu, at node 'custom'" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "is empty"), (b"hello\n", "not an ONNX model")]
)
def test_a_file_that_is_not_onnx_is_named(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(FusetuneError, match=f"bad.onnx.*{message}"):
        fusetune.build("bad.onnx")


def test_a_node_that_cannot_be_converted_is_named_and_nothing_is_printed(capfd):
    node = make_node("MaxPool", ["x"], ["y"], name="pool", kernel_shape=[2, 2], fast=1)
    with pytest.raises(FusetuneError, match=r"MaxPool at node 'pool'.*'fast'"):
        fusetune.build(onnx_model([node], {"x": [1, 1, 4, 4]}, ["y"]))
    gc.collect()
    assert capfd.readouterr() == ("", "")


def matmul_model(rows):
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    return onnx_model(nodes, {"x": [rows, 256]}, ["y"], {"w": randn(256, 512)})


def test_several_sizes_share_one_module_and_its_weights(tmp_path):
    module = fusetune.build(
        matmul_model("batch"), dim={"batch": [96, 192]}, output="both.so", shipped_records=False
    )
    for rows in (96, 192):
        assert_close(module(randn(rows, 256)), randn(rows, 256) @ randn(256, 512))
    assert (tmp_path / "both.so").stat().st_size < 1.5 * 256 * 512 * 4
    with pytest.raises(FusetuneError, match=r"built for: 'x' of \(96, 256\); 'x' of \(192, 256\)"):
        module(randn(5, 256))


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    (tmp_path / "net").mkdir()
    onnx.save(matmul_model(2), "net/m.onnx", save_as_external_data=True, location="m.data")
    assert_close(fusetune.build("net/m.onnx")(randn(2, 256)), randn(2, 256) @ randn(256, 512))
    (tmp_path / "net/m.data").rename("outside.data")
    proto = onnx.load("net/m.onnx", load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../outside.data"
    (tmp_path / "net/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(FusetuneError, match="outside the model's folder"):
        fusetune.build("net/m.onnx")


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(matmul_model(2).SerializeToString()[:5000])
    with pytest.raises(FusetuneError, match=r"cut\.onnx is not an ONNX model.*cut short"):
        fusetune.build("cut.onnx")


def test_a_computed_index_that_is_out_of_range_is_an_error_of_the_call():
    nodes = [make_node("Add", ["ids", "ids"], ["i"]), make_node("Gather", ["t", "i"], ["y"])]
    proto = onnx_model(nodes, {"ids": ([2], onnx.TensorProto.INT64)}, ["y"], {"t": randn(9, 3)})
    module = check(proto, {"ids": np.array([4, 1])})
    with pytest.raises(FusetuneError, match="include 2000000000, but must lie from -9 to 8"):
        module(np.array([0, 10**9]))
