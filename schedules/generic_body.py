"""The unscheduled TIR of a generic workload, from TVM's own definition of its operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te

from fusetune.core.view import View, axis_length
from fusetune.core.workload import Workload
from fusetune.schedules.elementwise import apply_epilogue


def define_operators(module: tvm.IRModule) -> tvm.IRModule:
    """Replace each Relax operator by a call of TIR."""
    with tvm.target.Target("llvm"):
        return relax.transform.LegalizeOps()(relax.backend.DispatchSortScan()(module))


def merge_calls(module: tvm.IRModule) -> tvm.tirx.PrimFunc:
    """Return `main` as one function of its parameters and then its results."""
    module = define_operators(module)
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
    # Scans declare the default layout outright, and FuseTIR takes that for a different buffer.
    plain = {
        param: tvm.tirx.decl_buffer(list(param.ty.shape), param.ty.dtype, param.name, layout=None)
        for param in function.params
        if param.ty.layout is not None
    }
    return tvm_ffi.structural_map(function, (tvm.ir.Var, lambda var: plain.get(var, var)))


def with_maps(workload: Workload, body: tvm.tirx.PrimFunc) -> tvm.tirx.PrimFunc:
    """Wrap a generic anchor in the workload's read maps, epilogue and write map.

    Each stage is a block of its own, for a schedule to inline. The read maps' are named `read`.
    """
    builder = relax.BlockBuilder()
    params = [
        relax.Var(f"input{i}", relax.TensorType([operand.size], operand.dtype))
        for i, operand in enumerate(workload.inputs)
    ]
    count = len(workload.operands)
    with builder.function("main", params):
        with builder.dataflow():
            reads = [
                builder.emit_te(partial(_read, operand.view), param, primfunc_name_hint="read")
                for param, operand in zip(params, workload.operands, strict=False)
            ]
            types = [relax.TensorType(list(out.shape), out.dtype) for out in workload.outputs]
            result = builder.emit(relax.call_tir(builder.add_func(body, "anchor"), reads, types))
            if len(types) == 1:
                result = builder.emit_te(
                    partial(_write, workload), result, *params[count:], primfunc_name_hint="write"
                )
            result = builder.emit_output(result)
        builder.emit_func_output(result)
    return merge_calls(builder.get())


def _sizes(shape: Sequence[int]) -> list[Any]:
    return [tvm.tirx.IntImm("int64", size) for size in shape]


def _read(view: View, flat: te.Tensor) -> te.Tensor:
    return te.compute(_sizes(view.shape), lambda *indices: flat[view.locate(indices)], name="read")


def _write(workload: Workload, anchor: te.Tensor, *extras: te.Tensor) -> te.Tensor:
    """Compute the output in memory order: one loop for each factor of the write map."""
    factors = [
        (stride, extent, axis, axis_length(each[position + 1 :]))
        for axis, each in enumerate(workload.output.view.axes)
        for position, (extent, stride) in enumerate(each)
    ]
    factors.sort(reverse=True)

    def element(*loops: Any) -> Any:
        indices = [tvm.tirx.IntImm("int64", 0)] * len(workload.output.shape)
        for loop, (_, _, axis, weight) in zip(loops, factors, strict=True):
            indices[axis] = indices[axis] + loop * weight
        loads = [
            flat(operand.view.locate(indices))
            for flat, operand in zip(extras, workload.extras, strict=True)
        ]
        return apply_epilogue(workload.epilogue, anchor(*indices), loads, lambda value: value)

    return te.compute(_sizes([extent for _, extent, _, _ in factors]), element, name="write")
