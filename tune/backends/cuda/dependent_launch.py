"""Programmatic dependent launch: a kernel is set up while the one before it is still ending.

No kernel releases its successor early. Done at the top of every kernel, that made whole models
slower on an H100. Without it, the successor starts as the last block exits.
"""

from typing import Any

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

OLDEST_CAPABILITY = 90

_LAUNCH_TAGS, _TAG = "tirx.kernel_launch_params", "tirx.use_programtic_dependent_launch"
_WAIT = """
__device__ __forceinline__ void wait_for_launch_ahead() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
"""


def _launch_dependently(kernel: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    wait = tirx.Evaluate(cuda_func_call("wait_for_launch_ahead", source_code=_WAIT))
    return (
        kernel.with_body(tirx.SeqStmt([wait, kernel.body]))
        .with_attr(_LAUNCH_TAGS, [_TAG, *kernel.attrs[_LAUNCH_TAGS]])
        # Through a __restrict__ pointer, the compiler may move a load to before the wait.
        .without_attr("tirx.noalias")
    )


def launch_dependently() -> Any:
    """Return the pass, for kernels that were split from their host functions."""
    return tirx.transform.prim_func_pass(_launch_dependently, opt_level=0)
