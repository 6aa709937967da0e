"""Times the fusion passes on graphs of 1,000 and of 10,000 operators.

python scripts/study.py pass_times
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from fusetune.fusion.passes import fuse

WIDTH = 16
Step = Callable[[Callable[[Any], Any], Any, Any], Any]
"""From a way to bind a call, the model's input and the last result: the next result."""
_rng = np.random.default_rng(0)


def weight(*shape: int) -> Any:
    return relax.const(_rng.standard_normal(shape, np.float32))


def transformer(emit: Callable[[Any], Any], first: Any, x: Any) -> Any:
    q, k, v = (emit(emit(op.matmul(x, weight(WIDTH, WIDTH))) + weight(WIDTH)) for _ in range(3))
    weights = emit(op.nn.softmax(emit(op.matmul(q, emit(op.permute_dims(k))))))
    x = emit(x + emit(op.matmul(weights, v)))
    return emit(op.nn.layer_norm(x, weight(WIDTH), weight(WIDTH), -1))


def elementwise_chain(emit: Callable[[Any], Any], first: Any, x: Any) -> Any:
    return emit(emit(op.tanh(x)) + first)


def view_chain(emit: Callable[[Any], Any], first: Any, x: Any) -> Any:
    return emit(op.permute_dims(x))


def towers(emit: Callable[[Any], Any], first: Any, x: Any) -> Any:
    halves = (emit(op.strided_slice(x, [1], [i], [i + WIDTH // 2])) for i in (0, WIDTH // 2))
    layers = (emit(op.matmul(each, weight(WIDTH // 2, WIDTH // 2))) for each in halves)
    return emit(op.concat([emit(op.nn.relu(each)) for each in layers], 1))


def fan_out(emit: Callable[[Any], Any], first: Any, x: Any) -> Any:
    return emit(x + emit(op.nn.softmax(emit(op.matmul(first, weight(WIDTH, WIDTH))))))


def growing_concat(emit: Callable[[Any], Any], first: Any, x: Any) -> Any:
    return emit(op.concat([x, emit(op.nn.softmax(first))], 0))


def repeat(step: Step, operators: int) -> tvm.IRModule:
    builder, bound = relax.BlockBuilder(), []
    x = first = relax.Var("x", relax.TensorType([WIDTH, WIDTH], "float32"))

    def emit(call: Any) -> Any:
        bound.append(builder.emit(call))
        return bound[-1]

    with builder.function("main", [first]):
        with builder.dataflow():
            while len(bound) < operators:
                x = step(emit, first, x)
            output = builder.emit_output(x)
        builder.emit_func_output(output)
    return builder.get()


def seconds(module: tvm.IRModule) -> float:
    start = time.process_time()
    fuse(module)
    return time.process_time() - start


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    print(f"{'graph':18}    1,000   10,000  ratio")
    for step in (transformer, elementwise_chain, view_chain, towers, fan_out, growing_concat):
        # Both sizes get equal time, around the same moment, since a machine's speed drifts.
        before = sum(seconds(repeat(step, 1000)) for _ in range(5))
        large = seconds(repeat(step, 10_000))
        small = (before + sum(seconds(repeat(step, 1000)) for _ in range(5))) / 10
        print(f"{step.__name__:18} {small:6.2f} s {large:6.2f} s  {large / small:5.1f}", flush=True)
