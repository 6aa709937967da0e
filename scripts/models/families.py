"""A model for each family of fusions, with tensors beyond a processor's own caches.

python scripts/bench.py --families
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as f

Model = tuple[nn.Module, tuple[Tensor, ...]]
_ROWS = 32768


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], layers: list[nn.Module]) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*self.layers, *inputs)


def model_of(
    function: Callable[..., Any], layers: list[nn.Module], *shapes: tuple[int, ...]
) -> Model:
    torch.manual_seed(0)
    for weights in nn.ModuleList(layers).parameters():
        weights.data.normal_(std=0.1)
    return _Function(function, layers).eval(), tuple(map(torch.randn, shapes))


def epilogues() -> Model:
    layers: list[nn.Module] = [nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64)]
    return model_of(lambda conv, norm, x: f.relu(norm(conv(x)) + x), layers, (16, 64, 96, 96))


def elementwise_regions() -> Model:
    def region(x: Tensor, y: Tensor) -> Tensor:
        return f.relu(f.interpolate(x, scale_factor=2) * 0.5 + y)

    return model_of(region, [], (8, 64, 64, 64), (8, 64, 128, 128))


def batch_regions() -> Model:
    return model_of(
        lambda x: torch.cat([f.relu(each) * 2 for each in x.chunk(8)]), [], (_ROWS, 256)
    )


def axis_simplification() -> Model:
    def cancelling(norm: nn.Module, x: Tensor) -> Any:
        return norm(x.permute(1, 2, 0).permute(2, 0, 1)[None].transpose(0, 1))

    return model_of(cancelling, [nn.LayerNorm(256)], (128, 256, 256))


def axis_operators() -> Model:
    def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = x.view(-1, 16, 128).transpose(0, 1)
        return heads * cos + torch.cat([-heads[..., 64:], heads[..., :64]], -1) * sin

    return model_of(rotary, [], (4096, 2048), (4096, 128), (4096, 128))


def strided_reads() -> Model:
    layers: list[nn.Module] = [nn.Linear(192, 32), nn.LayerNorm(192)]
    return model_of(lambda a, b, x: (a(x[:, :192]), b(x[:, 192:])), layers, (_ROWS, 384))


def strided_writes() -> Model:
    def writes(linear: nn.Module, norm: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([linear(x), norm(y)], 1)

    return model_of(writes, [nn.Linear(32, 128), nn.LayerNorm(128)], (_ROWS, 32), (_ROWS, 128))


def slice_scatter() -> Model:
    def scatter(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return torch.cat([z, torch.cat([x[:, 16:80], y[:, 32:96]], 1).reshape(len(z), -1)], 1)

    return model_of(scatter, [], (2 * _ROWS, 96), (2 * _ROWS, 128), (_ROWS // 2, 64))


def horizontal() -> Model:
    def shared(q: nn.Module, k: nn.Module, v: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([each(x).softmax(-1) for each in (q, k, v)], 1)

    return model_of(shared, [nn.Linear(256, 32) for _ in range(3)], (_ROWS, 256))


def recognition() -> Model:
    def spelled_out(x: Tensor) -> Tensor:
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (x @ x.mT / 8).softmax(-1) @ x

    return model_of(spelled_out, [], (8, 1024, 64))


FAMILIES = (
    epilogues,
    elementwise_regions,
    batch_regions,
    axis_simplification,
    axis_operators,
    strided_reads,
    strided_writes,
    slice_scatter,
    horizontal,
    recognition,
)
