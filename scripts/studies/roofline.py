"""Measures one core's FMA peak, and square matrix products beside it.

    python scripts/study.py roofline 2048 509 --budget 1m

Both operands are inputs, so a time includes packing one, and a call goes from NumPy to NumPy. The
peak and the product take turns, since the clock of a shared machine drifts.
"""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
import torch

import fusetune
from fusetune.backends.cpu.backend import CpuBackend
from fusetune.backends.cpu.rates import billions_a_second, peak_loop
from fusetune.core.arrays import aligned

_ROUNDS = 30


class Product(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sizes", nargs="+", type=int, metavar="N")
    parser.add_argument("--budget", default="1m", help="for each size (default: 1m)")
    parser.add_argument("--log", help="the record log (default: fusetune's own)")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    peak = peak_loop(CpuBackend(CpuBackend.default_device(1)))
    for size in options.sizes:
        operands = tuple(aligned(rng.standard_normal((size, size), np.float32)) for _ in "ab")
        module = fusetune.tune(
            Product().eval(), operands, threads=1, budget=options.budget, log=options.log
        )
        product = partial(module, *operands), 2 * size**3
        rates = np.array(
            [(billions_a_second(*peak), billions_a_second(*product)) for _ in range(_ROUNDS)]
        )
        most, ours = np.median(rates, axis=0)
        low, share, high = np.quantile(rates[:, 1] / rates[:, 0], [0.25, 0.5, 0.75])
        print(
            f"{size}³: {ours:.1f} of {most:.1f} GFLOP/s, {share:.1%} of the peak "
            f"(quartiles {low:.1%} to {high:.1%})"
        )
