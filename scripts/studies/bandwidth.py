"""Measures the memory's bandwidth, and beside it kernels that do little but move bytes.

    python scripts/study.py bandwidth --threads 1 2

A kernel's bytes are those of its input and its output, each counted once, and it has no search. It
takes turns with a loop that only reads, since the speed of a shared machine drifts.
"""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
import torch
from torch import nn

import fusetune
from fusetune.backends.cpu.backend import CpuBackend
from fusetune.backends.cpu.rates import billions_a_second, reading_loop
from fusetune.core.arrays import aligned

_ROUNDS = 20


class Argmax(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.argmax(1)


_KERNELS = {
    "group norm and SiLU": (nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU()), (1, 320, 64, 64)),
    "softmax over channels": (nn.Softmax(1), (1, 21, 512, 512)),
    "argmax over channels": (Argmax(), (1, 21, 512, 512)),
}


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="default: 1 2")
    parser.add_argument("--log", help="the record log (default: fusetune's own)")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    for threads in options.threads:
        reading = reading_loop(CpuBackend(CpuBackend.default_device(threads)))
        for name, (network, shape) in _KERNELS.items():
            x = aligned(rng.standard_normal(shape, np.float32))
            module = fusetune.build(network.eval(), x, threads=threads, log=options.log)
            kernel = partial(module, x), x.nbytes + module(x).nbytes
            rates = np.array(
                [(billions_a_second(*reading), billions_a_second(*kernel)) for _ in range(_ROUNDS)]
            )
            (most, ours), share = np.median(rates, axis=0), np.median(rates[:, 1] / rates[:, 0])
            print(f"{name}, {threads} thread(s): {ours:.1f} of {most:.1f} GB/s, {share:.0%}")
