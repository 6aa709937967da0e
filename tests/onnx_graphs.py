"""ONNX models from lines of its text format, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import assert_close
from onnx import helper, numpy_helper

import fusetune

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SLOW_ON_A_GPU = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])]
NUMBERS = {f"i{n}".replace("-", "_"): np.int64([n]) for n in range(-4, 9)} | {
    f"n{n}".replace("-", "_"): np.array(n) for n in range(-1, 9)
}
"""`i2` is [2], `i_1` is [-1], and `n2` is the scalar 2."""


def parsed(lines, inputs, weights=(), opset=18):
    """The outputs are the names in capitals. `inputs` has an example of each."""
    graph = onnx.parser.parse_graph(f"test () => () {{ {lines.replace('ms.', 'com.microsoft.')} }}")
    for name, x in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
    used = {name: x for name, x in (NUMBERS | dict(weights)).items() if name in lines}
    graph.initializer.extend(numpy_helper.from_array(np.array(x), n) for n, x in used.items())
    names = [name for node in graph.node for name in node.output if name.isupper()]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets)


def by_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_outputs(module, inputs, expected, tolerance=1e-4):
    for (name, actual), wanted in zip(module.run(inputs).items(), expected, strict=True):
        print(name)
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            assert_close(actual, wanted, tolerance)
        else:
            np.testing.assert_array_equal(actual, wanted)


def checked(model, *cases, target="cpu"):
    """Build with the first inputs as examples, and compare on all."""
    module = fusetune.build(model, cases[0], target=target, threads=1)
    for inputs in cases:
        assert_outputs(module, inputs, by_onnx_runtime(model, inputs))
    return module
