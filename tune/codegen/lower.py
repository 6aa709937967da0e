"""From scheduled TIR to machine code, or for a GPU to CUDA C and the code that launches it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from fusetune.codegen.dependent_launch import launch_dependently
from fusetune.core.device import INSTRUCTION_SETS, Device, Gpu
from fusetune.core.environment import default_variable
from fusetune.core.view import Shape


def tvm_target(device: Device, label: str = "") -> tvm.target.Target:
    """TVM generates one CUDA source for each distinct target, so `label` keeps functions apart."""
    if isinstance(device, Gpu):
        return tvm.target.Target({"kind": "cuda", "arch": device.isa, "model": label}, "llvm")
    isa = INSTRUCTION_SETS[device.isa]
    return tvm.target.Target({"kind": "llvm", "mtriple": isa.triple, "mcpu": isa.llvm_cpu})


def _by_origin(direct: list[Any], stock: Any) -> Any:
    """Return a pass that gives hand-emitted functions the `direct` passes, and others `stock`."""

    def lower(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        lowered = stock(tirx.transform.Filter(lambda f: "fusetune.direct" not in f.attrs)(module))
        ours = tirx.transform.Filter(lambda f: "fusetune.direct" in f.attrs)(module)
        lowered.update(tvm.transform.Sequential(direct)(ours))
        return lowered

    return tvm.transform.module_pass(lower, opt_level=0)


def _keep_variables_on_stack(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """TVM would ask its workspace pool for each local cell, which could then be in no register."""

    def marked(allocation: Any) -> Any:
        buffer = allocation.buffer
        if buffer.scope() != "local" or any(size != 1 for size in buffer.ty.shape):
            return allocation
        mark = {"disable_lower_builtin": tirx.IntImm("bool", 1)}
        return tirx.AllocBuffer(buffer, {**allocation.annotations, **mark})

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AllocBuffer, marked)))


def _pipeline(device: Device, dependent_launch: bool) -> tuple[Any, Any, Any]:
    """Lower hand-emitted functions by the few passes that they need, and others as TVM does.

    TVM's simplifier would take most of a candidate's build time, and its storage rewrite can merge
    a register tile into a larger buffer, from which LLVM cannot promote it.
    """
    stock, finalize_host, _ = s_tir.pipeline.default_s_tir_pipeline()
    passes = tirx.transform
    if isinstance(device, Gpu):
        # The buffers are flat already, and FlattenBuffer would widen each index to 64 bits.
        direct = [passes.SplitHostDevice(), passes.MakePackedAPI()]
    else:
        direct = [passes.FlattenBuffer(), passes.UnrollLoop(), passes.MakePackedAPI()]
        on_stack = passes.prim_func_pass(_keep_variables_on_stack, opt_level=0)
        stock = tvm.transform.Sequential([stock, on_stack])
    last = [*([launch_dependently()] if dependent_launch else []), passes.LowerIntrin()]
    return _by_origin(direct, stock), finalize_host, lambda: tvm.transform.Sequential(last)


@contextmanager
def lowering(device: Device, dependent_launch: bool = False) -> Iterator[str]:
    """Give the name of the TIR pipeline to build with."""
    name = f"fusetune.{device.kind}{'.dependent' * dependent_launch}"
    tirx.register_tir_pipeline(name, lambda: _pipeline(device, dependent_launch))
    # Where there is a driver, TVM would compile CUDA C at once, by its own options.
    with default_variable("TVM_COMPILE_FORCE_FALLBACK", "1"):
        yield name


def signature(function: tirx.PrimFunc) -> list[tuple[Shape, str]]:
    """Return the shape and dtype of each argument."""
    return [(tuple(map(int, param.ty.shape)), str(param.ty.dtype)) for param in function.params]


def compile_function(
    function: tirx.PrimFunc, device: Device, name: str = "kernel"
) -> tvm.runtime.Module:
    """Compile one function. A GPU's runs only once it is linked."""
    with lowering(device) as pipeline:
        return tirx.build(function.with_attr("global_symbol", name), tvm_target(device), pipeline)
