"""Runs the onnx package's own tests of single operators, and prints the table of docs/onnx.md.

Each test in float32, int64 and bool, or of a quantised operator, is built as a user's model would
be, with the operands that decide shapes made constant. It exits with 1 if any module is wrong.
"""

from __future__ import annotations

import argparse
import copy
import json
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import fusetune
from fusetune.core.arrays import Array
from fusetune.frontends.onnx.reference import OnnxReference
from fusetune.system.host import physical_cores
from harness.stretching import ENDS, Stretched, stretched

COMMON = """
    Abs Add And ArgMax ArgMin Attention AveragePool BatchNormalization Cast Ceil Clip Concat
    Constant ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace Div Dropout Einsum Elu Equal
    Erf Exp Expand Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish
    Identity InstanceNormalization IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax MatMul Max MaxPool Min Mod Mul Neg Not Or PRelu Pad Pow RMSNormalization Range
    Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize
    RotaryEmbedding Round ScatterElements ScatterND Shape Sigmoid Sin Slice Softmax Softplus Split
    Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose Trilu Unsqueeze Where
""".split()  # noqa: SIM905
"""The operators most used in inference. A few have no test in these types."""

QUANTISED = (
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
    *("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"),
)
"""Their tests are run in all types."""

_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
_SHAPE_LIKE = {
    *("axes", "axis", "block_shape", "delta", "depth", "ends", "image_shape", "K", "limit"),
    *("output_shape", "pads", "repeats", "roi", "scales", "shape", "size", "sizes", "split"),
    *("start", "starts", "steps", "training_mode", "ratio"),
    *("dft_length", "frame_length", "frame_step", "M"),
}
_OUTCOMES = ("passed", "refused", "caught", "wrong")


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    model: onnx.ModelProto
    inputs: dict[str, Array]
    expected: list[Array]
    rtol: float
    dim: Sequence[str] = ()


@dataclass(frozen=True)
class Result:
    """A module is `caught` if verification stops it, and `wrong` if nothing does."""

    name: str
    operator: str
    outcome: str
    detail: str = ""


def _array(value: Any) -> Array:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)


def _is_shape_like(node: onnx.NodeProto, name: str) -> bool:
    if node.op_type == "ConstantOfShape":
        return True
    formal = onnx.defs.get_schema(node.op_type, node.domain).inputs
    return formal[min(list(node.input).index(name), len(formal) - 1)].name in _SHAPE_LIKE


def cases(operators: Sequence[str]) -> Iterator[Case]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    for test in tests:
        assert test.model is not None and test.data_sets is not None
        graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
        is_plain = all(
            v.type.tensor_type.elem_type in _TYPES for v in (*graph.input, *graph.output)
        )
        if len(graph.node) != 1 or "_expanded" in test.name:
            continue
        if (node := graph.node[0]).op_type not in (operators or [node.op_type]):
            continue
        if not is_plain and node.op_type not in QUANTISED:
            continue
        given = {value.name: _array(each) for value, each in zip(graph.input, inputs, strict=True)}
        for name in [name for name in given if _is_shape_like(node, name)]:
            graph.initializer.append(numpy_helper.from_array(given.pop(name), name))
        yield Case(
            test.name, node.op_type, test.model, given, list(map(_array, outputs)), test.rtol
        )


def _over_a_range(case: Case, end: str) -> Case | None:
    """Return it at a larger size, with what the standard's own evaluator gives there."""

    def with_names(own: Stretched) -> onnx.ModelProto:
        model = copy.deepcopy(case.model)
        for value in (each for each in model.graph.input if each.name in case.inputs):
            named = onnx.helper.make_tensor_type_proto(
                value.type.tensor_type.elem_type, own.shape(value.name)
            )
            value.type.CopyFrom(named)
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
        return model

    def reference(own: Stretched, further: int) -> list[Array]:
        return list(OnnxReference(with_names(own), None)(own.at(further)))

    if (own := stretched(case.inputs, end, reference)) is None:
        return None
    model, inputs = with_names(own), own.at(5)
    try:
        expected = list(map(np.asarray, ReferenceEvaluator(model).run(None, inputs)))
    except Exception:
        return None
    return replace(case, model=model, inputs=inputs, expected=expected, dim=[own.dim])


def run(case: Case, end: str | None = None) -> Result:
    if end:
        if (ranged := _over_a_range(case, end)) is None:
            return Result(case.name, case.operator, "left out")
        case = ranged
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            (log := Path(folder, "empty.jsonl")).touch()
            module = fusetune.build(
                case.model, case.inputs, dim=case.dim, threads=1, log=log, target="cpu"
            )
            outputs = module.run(case.inputs)
    except fusetune.FusetuneError as error:
        outcome = "caught" if "disagrees with" in str(error) else "refused"
        return Result(case.name, case.operator, outcome, str(error))
    except Exception as error:
        return Result(case.name, case.operator, "refused", f"unexpected {error!r}")
    for (name, actual), expected in zip(outputs.items(), case.expected, strict=True):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return Result(case.name, case.operator, "wrong", f"{name} has another shape or type")
        rtol, atol = (case.rtol, 1e-5) if expected.dtype.kind == "f" else (0, 0)
        if not np.allclose(actual, expected, rtol, atol, equal_nan=True):
            return Result(case.name, case.operator, "wrong", f"{name} has other values")
    return Result(case.name, case.operator, "passed")


def _is_inference(result: Result) -> bool:
    is_ml = onnx.defs.has(result.operator, "ai.onnx.ml")
    is_training = onnx.defs.has(result.operator, "ai.onnx.preview.training")
    return not (is_ml or is_training or result.name.startswith("test_training_"))


def table(results: Sequence[Result]) -> str:
    quantised = [each for each in results if each.operator in QUANTISED]
    results = [each for each in results if each.operator not in QUANTISED]
    by_operator: dict[str, list[Result]] = defaultdict(list)
    for each in results:
        by_operator[each.operator].append(each)
    common = [name for name in by_operator if name in COMMON]
    groups: dict[str, list[Result]] = {
        f"The {len(common)} most used": [each for each in results if each.operator in common],
        **{f"- {op}": by_operator[op] for op in ("Attention", "Resize") if op in by_operator},
        f"The other {len(by_operator) - len(common)}": [
            each for each in results if each.operator not in common
        ],
        "All but training and `ai.onnx.ml`": list(filter(_is_inference, results)),
        f"The {len(QUANTISED)} quantised ones, in all types": quantised,
    }
    lines = ["| operators | tests | pass | refused | stopped by verification | silently wrong |"]
    lines.append("| --- " * 6 + "|")
    for label, own in groups.items():
        counts = Counter(each.outcome for each in own)
        passed, *others = (counts[outcome] for outcome in _OUTCOMES)
        share = f"{passed} ({passed / max(counts.total(), 1):.1%})"
        lines.append(f"| {' | '.join(map(str, (label, counts.total(), share, *others)))} |")
    failing = [
        f"{name} {failed}/{len(own)}"
        for name, own in sorted({**by_operator, "quantised": quantised}.items())
        if (failed := sum(each.outcome != "passed" for each in own))
    ]
    return "\n".join([*lines, "", f"Tests that do not pass: {', '.join(failing) or 'none'}."])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="by default, all")
    parser.add_argument("--json", action="store_true", help="print each test's outcome instead")
    parser.add_argument("--range", choices=ENDS, help="make a range of one length of each test")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth test")
    parser.add_argument("--start", type=int, default=0, metavar="N", help="skip the first N")
    options = parser.parse_args()
    chosen = [*cases(options.operators)][options.start :: options.every]
    with ProcessPoolExecutor(physical_cores(), get_context("spawn")) as pool:
        results = list(pool.map(partial(run, end=options.range), chosen))
    if not (results := [each for each in results if each.outcome != "left out"]):
        parser.error(f"the onnx package has no such tests for {', '.join(options.operators)}")
    print(json.dumps(list(map(asdict, results)), indent=1) if options.json else table(results))
    return int(any(each.outcome == "wrong" for each in results))


if __name__ == "__main__":
    sys.exit(main())
