"""Runs one schedule on the CPU."""

import numpy as np
import tvm_ffi
from tvm import tirx

from fusetune.backends.registry import backend_for
from fusetune.codegen.lower import signature
from fusetune.core.arrays import aligned_empty
from fusetune.runtime.threads import use_threads


def run_on_cpu(template, knobs, call, buffers, device):
    """Return the buffer that the call's outputs lie in."""
    return arguments_after_run(template, knobs, buffers, device)[len(buffers)]


def arguments_after_run(template, knobs, buffers, device):
    """The outputs and the scratch start out poisoned."""
    function, arguments = template.emit(knobs), []
    for position, (shape, dtype) in enumerate(signature(function)):
        arguments.append(aligned_empty(shape, dtype))
        if position >= len(buffers):
            arguments[-1][...] = np.nan if "float" in dtype else 77
        elif template.workload.inputs[position].constant:
            arguments[-1][...] = template.pack(knobs, position, buffers[position]).reshape(shape)
        else:
            arguments[-1][...] = buffers[position].reshape(shape)
    if not template.workload.family.needs_body:
        loops = function.body.seq if isinstance(function.body, tirx.SeqStmt) else [function.body]
        is_program = bool(template.workload.family.program())
        launched = (x for x in loops if x.kind == tirx.ForKind.PARALLEL or is_program)
        tasks = [int(x.extent) if x.kind == tirx.ForKind.PARALLEL else 1 for x in launched]
        assert tasks == [launch.blocks for launch in template.launches(knobs)]
    output, count = arguments[len(buffers)], len(template.workload.outputs)
    arguments[len(buffers) : len(buffers) + count] = [output] * count
    use_threads(2)
    backend_for(device).compile_function(function)["kernel"](*map(tvm_ffi.from_dlpack, arguments))
    return arguments
