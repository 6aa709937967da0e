"""Programmatic dependent launch: a kernel is set up while the one before it is still ending.

A template may do this itself: it releases its successor at once, and loads weights before it waits.
Any other kernel only waits, at its top. An early release there made whole models slower on an H100.
"""

from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder

from fusetune.schedules.cuda import hopper
from fusetune.tir.search import nodes

LAUNCH_TAGS, DEPENDENT = "tirx.kernel_launch_params", "tirx.use_programtic_dependent_launch"
NEVER_OVERLAPS = "fusetune.never_overlaps"
"""On a candidate. It is timed behind launches of itself, which only some kernels could overlap."""


def launch_dependently(*, all_kernels: bool) -> Any:
    """Return the pass, for kernels that were split from their host functions."""

    def mark(kernel: tirx.PrimFunc, overlaps: bool) -> tirx.PrimFunc:
        if LAUNCH_TAGS not in kernel.attrs:
            return kernel
        if not _waits(kernel):
            if not all_kernels:
                return kernel
            with IRBuilder() as wait:
                hopper.await_previous_kernel()
            kernel = kernel.with_body(tirx.SeqStmt([wait.get(), kernel.body]))
        if overlaps:
            kernel = kernel.with_attr(LAUNCH_TAGS, [DEPENDENT, *kernel.attrs[LAUNCH_TAGS]])
        # Through a __restrict__ pointer, the compiler may move a load to before the wait.
        return kernel.without_attr("tirx.noalias")

    def mark_all(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        overlaps = not any(NEVER_OVERLAPS in each.attrs for each in module.functions.values())
        marked = {name: mark(each, overlaps) for name, each in module.functions.items()}
        return tvm.IRModule(marked, attrs=module.attrs)

    return tvm.transform.module_pass(mark_all, opt_level=0)


def _waits(kernel: tirx.PrimFunc) -> bool:
    called = [each.value for each in nodes(kernel.body, tirx.Evaluate)]
    names = (getattr(each, "args", ())[:1] for each in called)
    return any(getattr(n, "value", None) == hopper.AWAITS_PREVIOUS_KERNEL for a in names for n in a)
