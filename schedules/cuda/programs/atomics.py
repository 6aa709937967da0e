"""Updates of global memory that no other thread can come between."""

from __future__ import annotations

from fusetune.schedules.cuda.device_functions import call
from fusetune.schedules.cuda.threads import Place
from fusetune.tir.statements import Expr

ATOMIC_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
ATOMIC_OPERATORS = {
    "add": "old + x",
    "multiply": "old * x",
    "maximum": "old < x || x != x ? x : old",
    "minimum": "x < old || x != x ? x : old",
}
_FOR_INTEGERS = {"maximum": "atomicMax", "minimum": "atomicMin"}


def combine_atomically(op: str, place: Place, value: Expr) -> None:
    """What has no instruction is tried again until no other thread has changed the place."""
    dtype = str(value.ty.dtype)
    own, is_float = ATOMIC_TYPES[dtype], "float" in dtype
    bits = "unsigned long long" if "64" in dtype else "unsigned"
    if op == "add":
        body = [f"atomicAdd(({own if is_float else bits}*)place, ({own if is_float else bits})x);"]
    elif op in _FOR_INTEGERS and not is_float:
        body = [f"{_FOR_INTEGERS[op]}(({own}*)place, x);"]
    else:
        body = [
            f"union {{ {bits} bits; {own if is_float else bits} value; }} seen, next;",
            f"seen.bits = *(volatile {bits}*)place;",
            "for (;;) {",
            "  const auto old = seen.value;",
            f"  next.value = {ATOMIC_OPERATORS[op]};",
            "  if (next.bits == seen.bits) return;",
            f"  const {bits} found = atomicCAS(({bits}*)place, seen.bits, next.bits);",
            "  if (found == seen.bits) return;",
            "  seen.bits = found;",
            "}",
        ]
    call(f"atomic_{op}_{dtype}", f"void* place, {own} x", body, place, value)
