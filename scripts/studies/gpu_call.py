"""Times the host's work for a warm call of a GPU module, on a driver that does nothing.

    fusetune build bert_mini --target cuda:sm_80 -o bert_mini.so
    python tests/emulator/run.py --idle python scripts/study.py gpu_call bert_mini.so

The inputs are TVM's tensors on the GPU, and each call's outputs are dropped at the next.
"""

from __future__ import annotations

import argparse
import statistics
import timeit
from functools import partial

import tvm

import fusetune

_ROUNDS, _CALLS = 30, 2000


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("modules", nargs="+", metavar="MODULE")
    calls = {}
    for path in parser.parse_args().modules:
        module = fusetune.load(path)
        inputs = [tvm.runtime.empty(spec.shape, spec.dtype, tvm.cuda()) for spec in module.inputs]
        counts = f"{len(inputs)} in, {len(module.outputs)} out, {len(module.kernels)} kernels"
        calls[f"{path} ({counts})"] = partial(module, *inputs)
    rounds = [[timeit.timeit(c, number=_CALLS) for c in calls.values()] for _ in range(_ROUNDS)]
    for name, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        low, median, high = (1e6 * each / _CALLS for each in statistics.quantiles(seconds))
        print(f"{name}: {median:.1f} µs (quartiles {low:.1f} to {high:.1f})")
