"""The kinds of model that importers get wrong without a word, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import assert_close, needs, onnx_model, randn
from onnx import TensorProto
from onnx.helper import make_node

import fusetune

INPUTS = {
    "image": randn(1, 2, 7, 9),
    "rows": randn(3, 4, 6, seed=1),
    "holes": np.where(randn(3, 5, seed=2) > 0.5, np.nan, randn(3, 5, seed=3)),
}
WEIGHTS = {
    "scales": np.float32([1, 1, 1.5, 0.6]),
    "empty": np.float32([]),
    "sizes": np.int64([1, 2, 5, 13]),
    "filters": randn(2, 2, 3, 3),
    "gain": randn(6),
    "thousand": np.float32(1000)[...],
    "hidden": np.float32([[0], [-np.inf], [0], [0]]),
    "matrix": randn(6, 6),
    "other": randn(6, 6, seed=1),
    "column": randn(4, 1),
    **{f"i{n}": np.int64([n]) for n in (-1, 0, 1, 2, 3)},
    **{f"w{n}": randn(2, 5 * n, 6, seed=n) for n in (3, 4)},
    **{f"r{n}": randn(2, 5 * n, 5, seed=n) / 2 for n in (3, 4)},
}
BOTH_WAYS = {"hidden_size": 5, "direction": "bidirectional"}


def node(op, inputs, outputs, **attributes):
    """Outputs in capitals are the model's."""
    return make_node(op, inputs.split(","), outputs.split(","), **attributes)


# fmt: off
GRAPHS = {
    7: [node("Upsample", "image", "UP", scales=[1.0, 1.0, 2.0, 2.0])],
    11: [node("Resize", "image,empty,empty,sizes", "SIZED", mode="linear")],
    19: [
        node("Resize", "image,,scales", "FRACTIONAL", mode="linear"),
        node("Resize", "image,,scales", "SMOOTH", mode="cubic", antialias=1),
        node("MaxPool", "image", "LOWER", kernel_shape=[2, 2], strides=[2, 2],
             auto_pad="SAME_LOWER"),
        node("MaxPool", "image", "PEAKS,PLACES", kernel_shape=[3, 2]),
        node("AveragePool", "image", "CEILED", kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4,
             ceil_mode=1),
        node("ConvTranspose", "image,filters", "SPREAD", strides=[2, 2], dilations=[2, 1],
             output_padding=[1, 0]),
        node("Conv", "image,filters", "SAME", strides=[2, 2], auto_pad="SAME_UPPER"),
        node("Relu", "SAME", "ALSO_USED"),
        node("Slice", "rows,i1,i2,i1,i-1", "nothing"),
        node("Concat", "rows,nothing,rows", "TWICE", axis=1),
        node("Shape", "rows", "shape"),
        node("Slice", "shape,i0,i1", "first"),
        node("Concat", "first,i-1", "target", axis=0),
        node("Reshape", "rows,target", "FLAT"),
        node("Gather", "rows,i-1", "LAST", axis=1),
        node("Relu", "holes", "KEEPS_NAN"),
        node("LayerNormalization", "rows,gain", "NORMAL,MEAN,FACTOR"),
        node("Round", "rows", "whole"),
        node("Add", "whole,thousand", "far"),
        node("LayerNormalization", "far,gain", "FAR_NORMAL"),
        node("Add", "rows,hidden", "masked"),
        node("Softmax", "masked", "MASKED_ROW"),
        node("Cast", "rows", "truncated", to=TensorProto.INT32),
        node("Cast", "truncated", "TRUTHS", to=TensorProto.BOOL),
        node("MatMul", "rows,matrix", "left"),
        node("MatMul", "rows,other", "right"),
        node("Add", "left,gain", "BY_COLUMN"),
        node("Add", "right,column", "BY_ROW"),
    ],
    14: [
        node("LSTM", "rows,w4,r4", "STEPS,STATE,CELL", **BOTH_WAYS),
        node("GRU", "rows,w3,r3", "GATED", linear_before_reset=1, **BOTH_WAYS),
    ],
}
# fmt: on


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "opset", [pytest.param(n, marks=[needs("onnxruntime", "1.32")] * (n == 19)) for n in GRAPHS]
)
def test_each_kind_matches_onnx_runtime(opset, target):
    proto = onnx_model(
        GRAPHS[opset], {n: list(x.shape) for n, x in INPUTS.items()}, [], WEIGHTS, opset
    )
    names = [name for each in GRAPHS[opset] for name in each.output if name.isupper()]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, INPUTS)
    outputs = fusetune.build(proto, target=target).run(INPUTS)
    for name, wanted in zip(names, expected, strict=True):
        print(name)
        assert_close(outputs[name], wanted, 1e-4)
