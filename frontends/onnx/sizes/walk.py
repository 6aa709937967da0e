"""Goes through a graph, node by node, with formulas for its sizes.

A node whose operands are all fixed is computed by its converter. One that computes lengths has a
rule. Any other only passes lengths on, and ONNX's own inference tells where, by their names.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, TensorProto

from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.region import MOST_REGIONS, Region, Split, Unproved
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import CURRENT, Trace
from fusetune.frontends.onnx.node import Node, constant, dtype_name
from fusetune.frontends.onnx.order import in_order, node_label
from fusetune.frontends.onnx.precision import computed, source_dtype
from fusetune.frontends.onnx.scope import Scope, operator_of, schema_of, tensor_type
from fusetune.frontends.onnx.sizes import control, layers, layout, scalars, windows
from fusetune.frontends.onnx.sizes.operands import follows_sizes, plan_operands
from fusetune.frontends.onnx.sizes.values import Length, Open, Sized, Step, Survey
from fusetune.frontends.onnx.translate import CONVERTERS, Values, converted, plain_attributes, read
from fusetune.frontends.onnx.varying import OUTPUTS, Varying, key_of
from fusetune.frontends.sizes import Sizing

RULES = {
    op: rule for x in (control, layers, layout, scalars, windows) for op, rule in x.RULES.items()
}
_MOST_READ = 1 << 12
"""Of a constant with more elements, only the shape is followed."""
_NEVER_FOLDED = {*control.RULES, "Conv", "ConvTranspose", "ConvInteger", "MatMul", "Gemm"}


def follow_sizes(model: onnx.ModelProto, sizing: Sizing, varying: Varying, region: Region) -> None:
    """`varying` is what `surveyed` gave."""
    _walk(model, sizing, found := Varying(), region)
    missed = {*found.computed, *found.moving} - {*varying.computed, *varying.moving}
    if missed and not varying.is_complete:
        raise Unproved(f"{(min(missed) or ('an output',))[0]} follows the sizes in too many ways")


def surveyed(model: onnx.ModelProto, sizing: Sizing) -> Varying:
    """Find what follows the sizes before any import, which would unroll a loop at its longest."""
    varying, boxes = Varying(), [sizing.ranges] if sizing.ranges else []
    for _ in range(2 * MOST_REGIONS):
        if not boxes:
            return replace(varying, is_complete=True)
        try:
            _walk(model, sizing, varying, Survey(boxes.pop()))
        except Split as split:
            boxes += sorted(split.boxes, key=lambda box: Region(box).count)
        except control.Unrolled as error:
            raise FusetuneError(
                f"the model cannot take {' and '.join(map(str, sizing.ranges))} as a range, since "
                f"{error}. Give that length as a list, as in --dim NAME=16,32"
            ) from None
        except Unproved:
            # The import words an invalid model's fault better, and a step may mend any other.
            break
    return varying


def _walk(model: onnx.ModelProto, sizing: Sizing, varying: Varying, region: Region) -> None:
    inputs = {}
    for spec in sizing.inputs_with(region.sizes):
        region.cause = f"the input {spec.name!r}"
        inputs[spec.name] = Sized(tuple(map(region.length, spec.shape)), spec.dtype)
    scope, token = replace(Scope.of(model), varying=varying), CURRENT.set(Trace())
    try:
        outputs = _run_graph(region, scope, {}, model.graph, [], inputs)
    except ValueError as error:
        raise Unproved(f"its graph cannot be followed ({error})") from error
    finally:
        CURRENT.reset(token)
    region.cause = "an output"
    tensors = {i: x for i, x in enumerate(outputs) if isinstance(x, Sized) and follows_sizes(x)}
    plan_operands(Step(region, 0, 0, lambda *_: []), varying, OUTPUTS, tensors, [])


def _run_graph(
    region: Region,
    scope: Scope,
    outer: Values,
    graph: GraphProto,
    operands: Sequence[Any],
    named: Mapping[str, Sized] | None = None,
) -> list[Any]:
    values = ChainMap[str, Any]({each.name: _stored(each) for each in graph.initializer}, outer)
    values.update((each.values.name, _sized(constant(each))) for each in graph.sparse_initializer)
    values.update(zip((each.name for each in graph.input), operands, strict=False))
    values.update(named or {})
    _run_nodes(region, scope, graph.node, values)
    return read(values, (each.name for each in graph.output))


def _stored(weight: TensorProto) -> Sized:
    if prod(weight.dims) <= _MOST_READ:
        return _sized(constant(weight))
    return Sized(tuple(weight.dims), dtype_name(weight.data_type), is_constant=True)


def _sized(x: Tensor) -> Sized:
    values = x.array if x.size <= _MOST_READ else None
    return Sized(x.shape, source_dtype(x), values, is_constant=True)


def _run_nodes(region: Region, scope: Scope, nodes: Sequence[NodeProto], values: Values) -> None:
    outer = region.cause
    for node in map(nodes.__getitem__, in_order(nodes)):
        label = f"{node.op_type} at node {node_label(node)!r}"
        region.cause = f"{label} in {outer}" if scope.depth else label
        step = Step(
            region, scope.opset, len(node.output), partial(_run_graph, region, scope, values)
        )
        try:
            results = _run_node(step, scope, node, read(values, node.input))
            values.update(zip(node.output, map(step.checked, results), strict=False))
        except (Split, Unproved, FusetuneError):
            raise
        except Exception as error:
            raise step.refusal(f"has sizes that cannot be followed ({summarize(error)})") from error
    region.cause = outer


def _run_node(step: Step, scope: Scope, node: NodeProto, operands: list[Any]) -> Sequence[Any]:
    op = operator_of(node)
    if op not in CONVERTERS or scope.function(node):
        inner, body = scope.entered(node, (_type(each, {}) for each in operands))
        own = dict.fromkeys(body.input) | dict(zip(body.input, operands, strict=False))
        _run_nodes(step.region, inner, body.node, own)
        return [own.get(name) for name in body.output]
    attributes, given = plain_attributes(scope, node), [x for x in operands if x is not None]
    if op not in _NEVER_FOLDED and all(x.is_fixed for x in given):
        tensors = [x and computed(Tensor(x.values).astype(x.dtype)) for x in operands]
        facts = Node(step.opset, node.output, step.run)
        return list(map(_sized, converted(op, tensors, attributes, facts)))
    if op in RULES:
        attributes = {n: _sized(a) if isinstance(a, Tensor) else a for n, a in attributes.items()}
        found = RULES[op](step, *operands, **attributes)
        results = [found] if isinstance(found, Sized) else list(found)[: step.outputs]
    else:
        results = _inferred(step, scope.standalone(node), operands)
    if op in control.RULES:
        return results
    key, is_constant = key_of(node), all(each.is_constant for each in given)
    data = {i: x for i, x in enumerate(operands) if x and x not in step.extents}
    if step.moving:
        scope.varying.moving.setdefault(key, set()).update(step.moving)
    if all(x.values is not None for x in results):
        return [x if x.is_fixed else replace(x, origin=(key, data)) for x in results]
    for number in (
        n for x in given if x in step.extents and follows_sizes(x) for n in step.entries(x)
    ):
        step.region.note(number)
    results = [replace(x, is_constant=is_constant) for x in results]
    plan_operands(step, scope.varying, key, data, results)
    return results


def _type(x: Any, names: dict[Length, str]) -> onnx.TypeProto:
    """`names` gets one for each length that is no plain number."""
    if not isinstance(x, Sized):
        return onnx.TypeProto()
    shape = [n if isinstance(n, int) else names.setdefault(n, f"n{len(names)}") for n in x.shape]
    return tensor_type(x.dtype, shape)


def _inferred(step: Step, node: NodeProto, operands: Sequence[Sized | None]) -> list[Sized]:
    names: dict[Length, str] = {}
    types = {name: _type(x, names) for name, x in zip(node.input, operands, strict=True) if name}
    found = onnx.shape_inference.infer_node_outputs(schema_of(node, step.opset), node, types)
    lengths = {name: length for length, name in names.items()}

    def length(dim: Any) -> Length:
        if dim.HasField("dim_value") or dim.dim_param in lengths:
            return lengths.get(dim.dim_param, dim.dim_value)
        if not any(isinstance(each, Open) for each in names):
            raise step.refusal("computes a length by no known formula")
        return Open()

    def result(name: str) -> Sized:
        """An output that has no inferred shape, as a dropout's mask, has that of the first."""
        tensor = found[name if name in found else node.output[0]].tensor_type
        shaped = tensor if tensor.HasField("shape") else found[node.output[0]].tensor_type
        if not shaped.HasField("shape"):
            raise step.refusal("has a result whose shape cannot be inferred")
        return Sized(tuple(map(length, shaped.shape.dim)), dtype_name(tensor.elem_type))

    return list(map(result, node.output))
