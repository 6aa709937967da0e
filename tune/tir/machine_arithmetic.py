"""Makes TVM compute on floats as IEEE 754 does, and on narrow integers as NumPy does.

Its simplifier takes floats for real numbers: `x == x` is true, `x - x` is 0, and `not a < b` is
`b <= a`. It takes integers never to wrap, so a uint8 plus 200 is at least 200. Its `max` and `min`
pass over a NaN, and its `!=` is false for one. So each such operation becomes a call that no pass
sees into, and that the last one spells out. Whatever goes through TVM's own passes, a kernel or a
reference, needs this first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from threading import Lock
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Expr = Any


def _extreme(loses: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """The operands are named, or each clamp in a chain would double the code."""
    first, second = tvm.ir.Var("first", a.ty), tvm.ir.Var("second", b.ty)
    chosen = tirx.Select(tirx.Or(loses(first, second), tirx.isnan(second)), second, first)
    return tirx.Let(first, a, tirx.Let(second, b, chosen))


_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name) for name in ("Sub", "Div", "EQ", "LT", "LE", "GT", "GE")},
    "NE": lambda a, b: tirx.Not(tirx.EQ(a, b)),
    "Max": partial(_extreme, tirx.LT),
    "Min": partial(_extreme, tirx.GT),
}
_WRAPPING: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name) for name in ("Add", "Sub", "Mul", "Div", "Mod")},
    **{name: getattr(tirx, name) for name in ("FloorDiv", "FloorMod")},
    "LShift": tirx.shift_left,
    "BitwiseNot": tirx.bitwise_not,
    "Cast": lambda value: value,
}
_NARROW = ("int8", "uint8", "int16", "uint16")
_REGISTERING = Lock()


def _scalar_type(expr: Expr) -> str:
    return str(expr.ty.dtype).partition("x")[0]


def _spelled(name: str, call: Expr) -> Expr:
    """C does not wrap a narrow integer until it is stored, and -128 / -1 traps on x86."""
    if (dtype := _scalar_type(call)) not in _NARROW:
        return _ON_FLOATS[name](*call.args)
    wide = str(call.ty.dtype).replace(dtype, "int64" if dtype == "uint16" else "int32")
    return tirx.Cast(call.ty.dtype, _WRAPPING[name](*(tirx.Cast(wide, x) for x in call.args)))


@cache
def _operator(name: str) -> Any:
    attributes = {
        "TCallEffectKind": tirx.CallEffectKind.Pure.value,
        "TVectorizable": True,
        "TScriptPrinterName": name,
        "default.FLowerIntrinsic": partial(_spelled, name),
    }
    for key, value in attributes.items():
        tvm.ir.register_op_attr(f"fusetune.{name}", key, value)
    return tvm.ir.Op.get(f"fusetune.{name}")


def _sealed(node: Expr, name: str, operands: Sequence[Expr]) -> Expr:
    if "float" in _scalar_type(operands[0]):
        is_at_risk = name in _ON_FLOATS
    else:
        is_at_risk = name in _WRAPPING and _scalar_type(node) in _NARROW
    if not is_at_risk:
        return node
    with _REGISTERING:
        return tvm.ir.Call(_operator(name), list(operands), ret_ty=node.ty)


def with_machine_arithmetic(module: tvm.IRModule) -> tvm.IRModule:
    """Rewrite its TIR functions. They can then be built, but no longer scheduled or saved."""
    binary = tuple(getattr(tirx, name) for name in (*_ON_FLOATS, *_WRAPPING))
    rules = [
        (tirx.Cast, lambda node: _sealed(node, "Cast", [node.value])),
        (tirx.BitwiseNot, lambda node: _sealed(node, "BitwiseNot", [node.a])),
        (binary, lambda node: _sealed(node, type(node).__name__, [node.a, node.b])),
    ]

    def rewritten(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
        return function.with_body(tvm_ffi.structural_map(function.body, rules))

    return tirx.transform.prim_func_pass(rewritten, opt_level=0)(module)
