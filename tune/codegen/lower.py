"""From scheduled TIR to machine code."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from fusetune.core.device import INSTRUCTION_SETS, Device
from fusetune.core.view import Shape

PIPELINE = "fusetune"


def tvm_target(device: Device) -> tvm.target.Target:
    isa = INSTRUCTION_SETS[device.isa]
    return tvm.target.Target({"kind": "llvm", "mtriple": isa.triple, "mcpu": isa.llvm_cpu})


def _pipeline() -> tuple[Any, Any, Any]:
    """Lower hand-emitted functions by the few passes that they need, and others as TVM does.

    TVM's simplifier would take most of a candidate's build time, and its storage rewrite can merge
    a register tile into a larger buffer, from which LLVM cannot promote it.
    """
    stock, finalize_host, finalize_device = s_tir.pipeline.default_s_tir_pipeline()
    short = tvm.transform.Sequential(
        [
            tirx.transform.FlattenBuffer(),
            tirx.transform.UnrollLoop(),
            tirx.transform.MakePackedAPI(),
        ]
    )

    def lower(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        lowered = stock(tirx.transform.Filter(lambda f: "fusetune.direct" not in f.attrs)(module))
        lowered.update(short(tirx.transform.Filter(lambda f: "fusetune.direct" in f.attrs)(module)))
        return lowered

    return tvm.transform.module_pass(lower, opt_level=0), finalize_host, finalize_device


def pipeline_name() -> str:
    tirx.register_tir_pipeline(PIPELINE, _pipeline)
    return PIPELINE


def signature(function: tirx.PrimFunc) -> list[tuple[Shape, str]]:
    """Return the shape and dtype of each argument."""
    return [(tuple(map(int, param.ty.shape)), str(param.ty.dtype)) for param in function.params]


def compile_function(function: tirx.PrimFunc, device: Device) -> tvm.runtime.Module:
    """Compile one function, which the result calls `kernel`."""
    named = function.with_attr("global_symbol", "kernel")
    return tirx.build(named, tvm_target(device), pipeline_name())
