"""Follows the sizes of a TVMScript module: Relax's shapes, and the TIR that it calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from fusetune.core.region import Region, Unproved, Whole
from fusetune.frontends.sizes import Sizing
from fusetune.frontends.tvmscript.size_expressions import Expressions
from fusetune.frontends.tvmscript.statements import Expr

Shape = Sequence[Whole]


def follow_sizes(
    source: Any, entry: Any, inputs: Sequence[Expr], sizing: Sizing, region: Region
) -> None:
    """`inputs` are the parameters of `entry` that `sizing` describes."""
    shapes = [spec.shape for spec in sizing.inputs_with(region.sizes)]
    region.cause = "the function"
    _follow(source, entry, _bound(inputs, shapes, region), region)


def _bound(params: Sequence[Expr], shapes: Sequence[Shape], region: Region) -> Expressions:
    values = {
        size: length
        for param, shape in zip(params, shapes, strict=True)
        for size, length in zip(getattr(param.ty, "shape", None) or (), shape, strict=False)
        if isinstance(size, tvm.ir.Var)
    }
    return Expressions(region, values)


def _follow(module: Any, function: Any, own: Expressions, region: Region) -> None:
    if isinstance(function, tirx.PrimFunc):
        for param in function.params:
            own.lengths(param.ty.shape)
        own.follow(function.body)
        return
    for binding in (each for block in function.body.blocks for each in block.bindings):
        call, op = binding.value, getattr(binding.value, "op", None)
        region.cause = f"{getattr(op, 'name', 'the value')} at {binding.var.name!r}"
        results = list(_shapes(binding.var.ty, own, region))
        if not isinstance(call, tvm.ir.Call):
            continue
        for each in _numbers(call.args):
            own.follow(each)
        if isinstance(op, tvm.ir.GlobalVar):
            callee = module[op]
            shapes = [next(_shapes(each.ty, own, region), ()) for each in call.args]
            _follow(module, callee, _bound(callee.params, shapes, region), region)
        elif getattr(op, "name", "") == "relax.call_tir":
            callee = module[call.args[0]]
            shapes = [*_shapes(call.args[1].ty, own, region), *results]
            _follow(module, callee, _bound(callee.params, shapes, region), region)


def _shapes(ty: Any, own: Expressions, region: Region) -> Iterator[Shape]:
    """Give that of each tensor in a value of this type."""
    for field in getattr(ty, "fields", ()):
        yield from _shapes(field, own, region)
    if isinstance(ty, relax.TensorType):
        shape = ty.shape if isinstance(ty.shape, relax.ShapeExpr | None) else ty.shape.ty
        if (lengths := getattr(shape, "values", None)) is None:
            raise Unproved(
                f"Relax cannot tell the shape of {region.cause}, as it could if each parameter had "
                "a shape, with one name for lengths that are equal"
            )
        yield own.lengths(lengths)


def _numbers(arguments: Sequence[Expr]) -> Iterator[Expr]:
    """Give the operands that are no tensors, such as a slice's ends."""
    for each in arguments:
        if isinstance(each, tvm.ir.Tuple | relax.ShapeExpr):
            yield from _numbers(each.fields if isinstance(each, tvm.ir.Tuple) else each.values)
        elif isinstance(each.ty, tvm.ir.PrimType):
            yield each
