"""Builds one small layer for the target that the command line names, and checks its result."""

import sys

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import fusetune
from fusetune.system.scratch import scratch_folder


def main(target: str) -> None:
    x, weights = np.random.default_rng(0).standard_normal((2, 24, 24), np.float32)
    declared = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape)] for n in "xy")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["y"])],
        "trial",
        next(declared),
        next(declared),
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    with scratch_folder() as folder:
        (log := folder / "empty.jsonl").touch()
        module = fusetune.build(model, target=target, log=log)
    error = np.abs(module(x) - x.astype(np.float64) @ weights).max()
    if not error < 1e-4:
        sys.exit(f"its result is wrong by {error:.1e}")
    print(f"built and run on {module.device}")


if __name__ == "__main__":
    main(sys.argv[1])
