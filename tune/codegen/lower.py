"""The passes from scheduled TIR to what TVM generates code from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from fusetune.core.view import Shape
from fusetune.tir.machine_arithmetic import with_machine_arithmetic

REVISION = 2
"""Raise it when the same function is to give other code, which the cache must then not serve."""


@dataclass(frozen=True)
class Lowering:
    """A back end's passes. Hand-emitted functions get only the few in `direct`.

    TVM's simplifier would take most of a candidate's build time, and its storage rewrite can merge
    a register tile into a larger buffer, from which LLVM cannot promote it. Other functions get
    TVM's own passes, and then `after_stock`. `after_split` sees host functions and kernels alike.
    """

    direct: Sequence[Any]
    after_stock: Sequence[Any] = ()
    after_split: Sequence[Any] = ()

    def pipeline(self) -> tuple[Any, Any, Any]:
        """Return it in the form that `tirx.register_tir_pipeline` takes."""
        stock, finalize_host, _ = s_tir.pipeline.default_s_tir_pipeline()
        passes, in_turn = tirx.transform, tvm.transform.Sequential

        def lower(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
            others = passes.Filter(lambda f: "fusetune.direct" not in f.attrs)(module)
            ours = passes.Filter(lambda f: "fusetune.direct" in f.attrs)(module)
            lowered = in_turn([stock, *self.after_stock])(with_machine_arithmetic(others))
            lowered.update(in_turn(list(self.direct))(ours))
            return in_turn(list(self.after_split))(lowered)

        return tvm.transform.module_pass(lower, opt_level=0), finalize_host, passes.LowerIntrin


def signature(function: tirx.PrimFunc) -> list[tuple[Shape, str]]:
    """Return the shape and dtype of each argument. It is passed as its `stored_dtype`."""
    return [(tuple(map(int, param.ty.shape)), str(param.ty.dtype)) for param in function.params]
