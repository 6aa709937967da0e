"""Layers that tiles divide, each beside a near twin that no tile divides. Compare their GFLOP/s:

python scripts/tune.py scripts/models/ragged.py:layers --threads 1 --budget 45s --no-fuse grouping
"""

import torch
from torch import Tensor, nn


class Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linears = nn.ModuleList([nn.Linear(1536, 384), nn.Linear(1531, 379)])
        self.convs = nn.ModuleList([nn.Conv2d(128, 128, 3, 2), nn.Conv2d(127, 125, 3, 2)])

    def forward(self, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
        products = [linear(x) for linear, x in zip(self.linears, (a, b), strict=True)]
        # Channels last, as inside a network.
        images = zip(self.convs, (c, d), strict=True)
        return products + [conv(x.movedim(-1, 1)).movedim(1, -1) for conv, x in images]


def layers() -> tuple[nn.Module, tuple[Tensor, ...]]:
    shapes = (128, 1536), (127, 1531), (1, 57, 57, 128), (1, 59, 59, 127)
    return Layers().eval(), tuple(torch.randn(shape) for shape in shapes)
