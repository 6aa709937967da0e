"""Walks a user's Relax function. Calls of its other functions are inlined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import relax

from fusetune.core.errors import data_dependent
from fusetune.frontends.algebra import indexing
from fusetune.frontends.algebra.algorithms.ordering import top_k
from fusetune.frontends.algebra.algorithms.scans import scan
from fusetune.frontends.algebra.literals import judged
from fusetune.frontends.algebra.tensor import Tensor, emit, emit_several
from fusetune.frontends.algebra.trace import translating
from fusetune.frontends.tvmscript.lift import apply_function, specialized
from fusetune.tir.sizes import formula, is_of_sizes, lengths, shape_expr, sizes_in, variable

_UNCHECKED_INDEXING = (
    "gather_nd",
    "scatter_nd",
    "index_tensor",
    "index_put",
    "dynamic_strided_slice",
)
_DEEPEST_CALLS = 32


def translate(module: tvm.IRModule, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(_tensors(_Frame(module, 0).call(module["main"], inputs)))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        yield from (tensor for each in value for tensor in _tensors(each))
    else:
        raise ValueError("it gives something that is not a tensor")


def _expr(value: Any) -> Any:
    if isinstance(value, tuple):
        return relax.Tuple(list(map(_expr, value)))
    return value.expr if isinstance(value, Tensor) else value


def _ordered(name: str, x: Tensor, attrs: Any) -> Any:
    """TVM's own sorts call a library that a deployed runtime lacks."""
    axis = int(attrs.axis)
    count = int(attrs.k) if name == "topk" and attrs.k > 0 else x.shape[x.axis(axis)]
    largest = bool(attrs.largest if name == "topk" else attrs.descending)
    values, indices = top_k(x, count, axis, largest=largest)
    if name == "sort":
        return values
    indices = indices.astype(str(attrs.dtype))
    wanted = attrs.ret_type if name == "topk" else "indices"
    return {"values": values, "indices": indices, "both": (values, indices)}[wanted]


class _Frame:
    """A value is a `Tensor`, a tuple of values, or a Relax expression such as a shape."""

    def __init__(self, module: tvm.IRModule, depth: int) -> None:
        self._module, self._depth = module, depth
        self._values: dict[Any, Any] = {}

    def call(self, function: Any, arguments: Sequence[Any]) -> Any:
        sizes = {
            size: variable(n)
            for param, tensor in zip(function.params, arguments, strict=True)
            if isinstance(tensor, Tensor) and param.ty.shape is not None
            for size, n in zip(param.ty.shape, tensor.shape, strict=True)
            if isinstance(size, tvm.ir.Var) and not is_of_sizes(size)
        }
        function = function.bind_symbolic_vars(sizes) if sizes else function
        self._values = dict(zip(function.params, arguments, strict=True))
        for binding in (each for block in function.body.blocks for each in block.bindings):
            op = getattr(getattr(binding.value, "op", None), "name", "the value")
            with translating(f"{op} at {binding.var.name!r}"):
                self._values[binding.var] = self._value(binding.value)
        return self._value(function.body.body)

    def _value(self, expr: Any) -> Any:
        match expr:
            case tvm.ir.Var() if not is_of_sizes(expr):
                return self._values[expr]
            case tvm.ir.GenericConst() if hasattr(expr.value, "numpy"):
                return judged(Tensor(expr.value.numpy()))
            case tvm.ir.Tuple():
                return tuple(map(self._value, expr.fields))
            case tvm.ir.TupleGetItem():
                return self._value(expr.tuple_value)[expr.index]
            case relax.If():
                raise data_dependent("an `if` in a Relax function")
            case tvm.ir.Call() if not tvm.ir.is_prim_expr(expr):
                return self._call(expr, list(map(self._value, expr.args)))
        return expr

    def _call(self, call: Any, args: list[Any]) -> Any:
        if isinstance(call.op, tvm.ir.GlobalVar) and self._depth < _DEEPEST_CALLS:
            return _Frame(self._module, self._depth + 1).call(self._module[call.op], args)
        name = call.op.name.removeprefix("relax.") if isinstance(call.op, tvm.ir.Op) else "call_"
        if name == "call_tir":
            several = getattr(call.ty, "fields", None)
            shapes = [x.shape for x in args[1]] + [lengths(t.shape) for t in several or [call.ty]]
            function = self._module[args[0]]
            results = apply_function(
                specialized(function, dict(zip(function.params, shapes, strict=True))), args[1]
            )
            return tuple(results) if several else results[0]
        if name == "shape_of":
            return shape_expr(args[0].shape)
        if name == "strided_slice" and sizes_in([call.args[0].ty, *call.args[1:]]):
            x = args[0]
            for axis, *bounds in zip(*(map(formula, each) for each in args[1:]), strict=True):
                x = x.slice(axis, *bounds)
            return x
        if name == "take":
            table, axis = (
                (args[0].reshape([-1]), 0)
                if call.attrs.axis is None
                else (args[0], int(call.attrs.axis))
            )
            indices = args[1] if isinstance(args[1], Tensor) else Tensor(formula(args[1]))
            if call.attrs.mode == "fast":
                return indexing.take(table, indices, axis, from_end=False)
            if call.attrs.mode in ("wrap", "clip"):
                return indexing.look_up(table, indices, axis, call.attrs.mode)
        if name in ("gather_elements", "scatter_elements"):
            places = indexing.along_axis(args[0], args[1], int(call.attrs.axis))
            if name == "gather_elements":
                return indexing.gather(args[0], places)
            return indexing.scatter(args[0], places, args[2], call.attrs.reduction)
        if name in ("sort", "argsort", "topk"):
            return _ordered(name, args[0], call.attrs)
        if name in ("cumsum", "cumprod"):
            x = args[0].astype(str(call.ty.dtype))
            x, axis = (x.reshape([-1]), 0) if call.attrs.axis is None else (x, int(call.attrs.axis))
            return scan(name, x, axis, exclusive=bool(call.attrs.exclusive))
        if name.startswith("call_") or name in _UNCHECKED_INDEXING:
            raise ValueError("it is not supported; use Relax's tensor operators, take or call_tir")
        again = tvm.ir.Call(call.op, list(map(_expr, args)), call.attrs, call.ty_args)
        return tuple(emit_several(again)) if hasattr(call.ty, "fields") else emit(again)
