"""Calls of TIR, whose functions may have the variables of sizes anywhere in them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import relax, te, tirx

from fusetune.operators.calls import Call, Expr, dtype_of, shape_of
from fusetune.operators.plain_calls import described
from fusetune.tir.sizes import lengths, tensor_type, variable, with_plain_buffers


def call_kernel(
    builder: relax.BlockBuilder,
    name: str,
    define: Callable[..., Any],
    operands: Sequence[Expr],
    attributes: Mapping[str, Any],
) -> Call:
    """Call the tensor expression that `define` makes of the operands.

    Records know it by `name` and `attributes`, and so outlive a change in how TVM prints it.
    """
    tensors = [te.placeholder(list(map(variable, shape_of(x))), dtype_of(x)) for x in operands]
    function = te.create_prim_func([*tensors, define(*tensors)], "int64")
    return call_function(builder, name, function.with_attrs(described(name, attributes)), operands)


def call_function(
    builder: relax.BlockBuilder, name: str, function: tirx.PrimFunc, operands: Sequence[Expr]
) -> Call:
    """`function` takes the operands, and then its results."""
    function = with_plain_buffers(function.without_attr("global_symbol"))
    results = list(function.params)[len(operands) :]
    types = [tensor_type(lengths(each.ty.shape), each.ty.dtype) for each in results]
    return relax.call_tir(builder.add_func(function, name), list(operands), types)
