"""Calls from TIR of small CUDA C functions, whose text travels with the call."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script import builder as tir

from fusetune.schedules.cuda.threads import Place
from fusetune.tir.statements import Expr

_C_TYPES = {"void": "void", "bool": "bool", "int32": "int", "float32": "float"}


def value(
    dtype: str,
    name: str,
    parameters: str,
    body: Sequence[str],
    *args: Place | Expr,
    preamble: str = "",
) -> Expr:
    """Return what the function gives. A place is passed as its address."""
    head = f"{preamble}\n__device__ __forceinline__ {_C_TYPES[dtype]} {name}({parameters}) {{"
    values = (tirx.address_of(arg[0][arg[1]]) if isinstance(arg, tuple) else arg for arg in args)
    source = "\n  ".join([head, *body]) + "\n}\n"
    return cuda_func_call(name, *values, source_code=source, return_type=dtype)


def call(
    name: str, parameters: str, body: Sequence[str], *args: Place | Expr, preamble: str = ""
) -> None:
    tir.evaluate(value("void", name, parameters, body, *args, preamble=preamble))


def shared_address(pointer: str) -> str:
    """Spell a pointer into shared memory as the 32 bits that instructions take."""
    return f"(unsigned)__cvta_generic_to_shared({pointer})"
