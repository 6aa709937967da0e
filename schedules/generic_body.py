"""The unscheduled TIR of a generic workload, from TVM's own definition of its operator."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import tvm
from tvm import relax, te
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from fusetune.core.region import current
from fusetune.core.size import most
from fusetune.core.view import View, axis_length
from fusetune.core.workload import Workload
from fusetune.operators.kernels import call_kernel
from fusetune.schedules.elementwise import LIBRARY, apply_steps
from fusetune.tir.sizes import tensor_type, variable, with_plain_buffers
from fusetune.tir.statements import parameter
from fusetune.tir.wide_indices import with_wide_indices


def merge_calls(module: tvm.IRModule) -> tvm.tirx.PrimFunc:
    """Return `main`, which calls only TIR, as one function of its parameters and its results."""
    module = module.clone()
    inner = module["main"].without_attr("global_symbol").with_attr("Primitive", 1)
    del module["main"]
    builder = relax.BlockBuilder(module)
    merged = builder.add_func(inner, "merged")
    params = [relax.Var(param.name, param.ty) for param in inner.params]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(merged(*params))
        builder.emit_func_output(result)
    function = relax.transform.FuseTIR()(builder.get())["merged"]
    results = len(inner.ret_ty.fields) if isinstance(inner.ret_ty, tvm.ir.TupleType) else 1
    # FuseTIR drops the parameters that are never read, which would shift the others.
    if len(function.params) != len(params) + results:
        raise ValueError("its definition ignores an operand")
    return with_plain_buffers(function)


def with_maps(workload: Workload, body: tvm.tirx.PrimFunc) -> tvm.tirx.PrimFunc:
    """Wrap a generic anchor in the workload's read maps, epilogue and write map.

    Each stage is a block of its own, for a schedule to inline. The read maps' are named `read`.
    """
    builder = relax.BlockBuilder()
    params = [
        relax.Var(f"input{i}", tensor_type([operand.size], operand.dtype))
        for i, operand in enumerate(workload.inputs)
    ]
    # These differ from the workload's where a float32 tensor is stored in float16.
    count, dtypes = len(workload.operands), [str(param.ty.dtype) for param in body.params]
    with builder.function("main", params):
        with builder.dataflow():
            reads = [
                builder.emit(
                    call_kernel(builder, "read", partial(_read, o.view, dtype), [param], {})
                )
                for param, o, dtype in zip(params, workload.operands, dtypes, strict=False)
            ]
            results = zip(workload.outputs, dtypes[count:], strict=True)
            types = [tensor_type(out.shape, dtype) for out, dtype in results]
            anchor = builder.add_func(with_wide_indices(with_plain_buffers(body)), "anchor")
            result = builder.emit(relax.call_tir(anchor, reads, types))
            if len(types) == 1:
                write = builder.add_func(
                    with_plain_buffers(_writer(workload, dtypes[count])), "write"
                )
                flat = tensor_type([workload.output.size], workload.output.dtype)
                result = builder.emit(relax.call_tir(write, [result, *params[count:]], flat))
            result = builder.emit_output(result)
        builder.emit_func_output(result)
    return merge_calls(builder.get())


def _sizes(shape: Sequence[int]) -> list[Any]:
    return [variable(current().length(size)) for size in shape]


def _read(view: View, dtype: str, flat: te.Tensor) -> te.Tensor:
    return te.compute(
        _sizes(view.shape), lambda *i: flat(view.locate(i)).astype(dtype), name="read"
    )


def _writer(workload: Workload, dtype: str) -> tvm.tirx.PrimFunc:
    """Return the epilogue and the write, in memory order: a loop for each factor of the map."""
    factors = [
        (stride, extent, axis, axis_length(each[position + 1 :]))
        for axis, each in enumerate(workload.output.view.axes)
        for position, (extent, stride) in enumerate(each)
    ]
    factors.sort(key=lambda factor: list(map(most, factor)), reverse=True)

    with IRBuilder() as builder, tir.prim_func(s_tir=True, private=True):
        anchor = tir.arg("anchor", tir.buffer(_sizes(workload.output.shape), dtype, layout=None))
        *extras, output = (parameter(o.size, o.dtype) for o in (*workload.extras, workload.output))
        with ExitStack() as nest:
            extents = _sizes([extent for _, extent, _, _ in factors] or [1])
            loops = [nest.enter_context(tir.serial(extent)) for extent in extents]
            nest.enter_context(tir.sblock("write"))
            axes = list(map(tir.axis.spatial, extents, loops))
            indices = _sizes([0] * len(workload.output.shape))
            position = variable(workload.output.view.offset)
            for loop, (stride, _, axis, weight) in zip(axes, factors, strict=False):
                indices[axis], position = indices[axis] + loop * weight, position + loop * stride
            loads = [
                flat[operand.view.locate(indices)]
                for flat, operand in zip(extras, workload.extras, strict=True)
            ]
            value = tvm.tirx.BufferLoad(anchor, indices)
            value = apply_steps(workload.epilogue, value, loads, lambda each: each, LIBRARY)
            tir.buffer_store(output, value.astype(workload.output.dtype), [position])
    return builder.get()
