"""Measures one core's FMA peak, and square matrix products beside it.

    python scripts/roofline.py 2048 509 --budget 1m

Both operands are inputs, so a time includes packing one, and a call goes from NumPy to NumPy. The
peak and the product take turns, since the clock of a shared machine drifts.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import tvm_ffi

import fusetune
from fusetune.backends.registry import backend_for
from fusetune.core import host
from fusetune.core.arrays import aligned
from fusetune.schedules.cpu import loops
from fusetune.schedules.statements import define, parameter

_STEPS, _CHAINS, _ROUNDS = 5_000_000, 12, 30


class Product(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def peak_loop() -> tuple[Callable[[], object], int]:
    """Return a call that only multiplies and adds, in registers, and its operations."""
    device = host.host_device(host.instruction_sets()[0], 1)
    lanes, size = device.lanes, _CHAINS * device.lanes

    def body() -> None:
        data, sums = parameter(size), loops.registers(size)
        factor = loops.keep(loops.load(data, 0, lanes))
        with loops.unrolled(_CHAINS) as chain:
            loops.store(sums, chain * lanes, loops.load(data, chain * lanes, lanes), lanes)
        with loops.serial(_STEPS), loops.unrolled(_CHAINS) as chain:
            total = loops.load(sums, chain * lanes, lanes) * factor + factor
            loops.store(sums, chain * lanes, total, lanes)
        with loops.unrolled(_CHAINS) as chain:
            loops.store(data, chain * lanes, loops.load(sums, chain * lanes, lanes), lanes)

    function = backend_for(device).compile_function(define(body))["kernel"]
    start = np.linspace(0.1, 0.5, size, dtype=np.float32)
    return lambda: function(tvm_ffi.from_dlpack(aligned(start.copy()))), 2 * size * _STEPS


def gflops(call: Callable[[], object], operations: int) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.1:
        call()
        calls += 1
    return calls * operations / elapsed / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sizes", nargs="+", type=int, metavar="N")
    parser.add_argument("--budget", default="1m", help="for each size (default: 1m)")
    parser.add_argument("--log", help="the record log (default: fusetune's own)")
    options, rng, peak = parser.parse_args(), np.random.default_rng(0), peak_loop()
    for size in options.sizes:
        operands = tuple(aligned(rng.standard_normal((size, size), np.float32)) for _ in "ab")
        module = fusetune.tune(
            Product().eval(), operands, threads=1, budget=options.budget, log=options.log
        )
        product = partial(module, *operands), 2 * size**3
        rates = np.array([(gflops(*peak), gflops(*product)) for _ in range(_ROUNDS)])
        most, ours = np.median(rates, axis=0)
        low, share, high = np.quantile(rates[:, 1] / rates[:, 0], [0.25, 0.5, 0.75])
        print(
            f"{size}³: {ours:.1f} of {most:.1f} GFLOP/s, {share:.1%} of the peak "
            f"(quartiles {low:.1%} to {high:.1%})"
        )
