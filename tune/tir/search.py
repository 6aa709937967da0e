"""Finds and tells apart the nodes of a piece of TIR."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx


def nodes(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def callee_of(expr: Any) -> str:
    return str(expr.op.name).rpartition(".")[2] if isinstance(expr, tvm.ir.Call) else ""


def branches_of(expr: Any) -> tuple[Any, Any, Any] | None:
    if isinstance(expr, tirx.Select):
        return expr.condition, expr.true_value, expr.false_value
    return tuple(expr.args) if callee_of(expr) == "if_then_else" else None


def operands_of(expr: Any) -> list[Any]:
    """Return the expressions right below it, with a load's indices."""
    parts = (getattr(expr, name, None) for name in ("a", "b", "value"))
    below = (*parts, *getattr(expr, "args", ()), *getattr(expr, "indices", ()))
    return [each for each in below if isinstance(each, tvm.ir.Expr)]
