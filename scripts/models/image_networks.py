"""A detector in the style of YOLO, and the U-Net of a diffusion model."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as f

from fusetune.frontends.builtin.weights import randomize


def _unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _Stage(nn.Module):
    """Half of the channels go through `depth` residual pairs, and every step's result is joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs, 1), _unit((2 + depth) * half, outputs, 1)
        pairs = (nn.Sequential(_unit(half, half), _unit(half, half)) for _ in range(depth))
        self.pairs = nn.ModuleList(pairs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]))
        joined: Tensor = self.last(torch.cat(parts, 1))
        return joined


class Detector(nn.Module):
    """It gives each place's box, as four distances from 16 bins each, and its classes."""

    def __init__(self, classes: int = 80) -> None:
        super().__init__()
        self.stem, widths = _unit(3, 16, stride=2), (16, 32, 64, 128, 256)
        self.body = nn.ModuleList(
            nn.Sequential(_unit(a, b, stride=2), _Stage(b, b, depth))
            for (a, b), depth in zip(pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.narrow, self.pooled = _unit(256, 128, 1), _unit(512, 256, 1)
        self.rising = nn.ModuleList([_Stage(384, 128), _Stage(192, 64)])
        self.halving = nn.ModuleList(_unit(n, n, stride=2) for n in (64, 128))
        self.falling = nn.ModuleList([_Stage(192, 128), _Stage(384, 256)])
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(_unit(n, own), _unit(own, own), nn.Conv2d(own, own, 1))
                for n in widths[2:]
            )
            for own in (64, classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.stem(x)]
        for stage in self.body:
            maps.append(stage(maps[-1]))
        pools = [self.narrow(maps.pop())]
        for _ in range(3):
            pools.append(f.max_pool2d(pools[-1], 5, 1, 2))
        ups = [self.pooled(torch.cat(pools, 1))]
        for stage in self.rising:
            ups.append(stage(torch.cat([f.interpolate(ups[-1], scale_factor=2), maps.pop()], 1)))
        levels = [ups.pop()]
        for halve, stage in zip(self.halving, self.falling, strict=True):
            levels.append(stage(torch.cat([halve(levels[-1]), ups.pop()], 1)))
        bins, scores = (
            torch.cat([head(each).flatten(2) for head, each in zip(own, levels, strict=True)], 2)
            for own in (self.boxes, self.classes)
        )
        distances = (torch.unflatten(bins, 1, (4, 16)).softmax(2) * torch.arange(16)[:, None]).sum(
            2
        )
        return torch.cat([distances, scores.sigmoid()], 1)


def _normed(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool) -> None:
        super().__init__()
        self.first, self.second = _normed(inputs, outputs), _normed(outputs, outputs)
        self.time, self.skip = nn.Linear(256, outputs), nn.Conv2d(inputs, outputs, 1)
        self.norm = nn.GroupNorm(32, outputs) if attends else None
        self.attention = nn.MultiheadAttention(outputs, 4, batch_first=True) if attends else None

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y: Tensor = self.skip(x) + self.second(self.first(x) + self.time(time)[..., None, None])
        if self.norm is None or self.attention is None:
            return y
        tokens = self.norm(y).flatten(2).transpose(1, 2)
        mixed: Tensor = self.attention(tokens, tokens, tokens, need_weights=False)[0]
        return y + mixed.transpose(1, 2).reshape(y.shape)


class Denoiser(nn.Module):
    """Three levels with group norms, of which the lower two have attention."""

    def __init__(self, widths: tuple[int, ...] = (96, 192, 384)) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU())
        self.first, self.last = nn.Conv2d(4, widths[0], 3, padding=1), _normed(widths[0], 4)
        downs = pairwise((widths[0], *widths))
        self.downs = nn.ModuleList(_Block(a, b, b > widths[0]) for a, b in downs)
        self.halving = nn.ModuleList(nn.Conv2d(n, n, 3, 2, 1) for n in widths[:-1])
        self.ups = nn.ModuleList(_Block(a + b, b, b > widths[0]) for a, b in pairwise(widths[::-1]))

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        time = self.time(step)
        skips = [self.downs[0](self.first(x), time)]
        for halve, block in zip(self.halving, self.downs[1:], strict=True):
            skips.append(block(halve(skips[-1]), time))
        x = skips.pop()
        for block in self.ups:
            x = block(torch.cat([f.interpolate(x, scale_factor=2), skips.pop()], 1), time)
        noise: Tensor = self.last(x)
        return noise


def detector() -> tuple[nn.Module, tuple[Tensor, ...]]:
    """About the size of YOLOv8n, on 640×640."""
    torch.manual_seed(0)
    randomize(network := Detector())
    return network.eval(), (torch.randn(1, 3, 640, 640),)


def denoiser() -> tuple[nn.Module, tuple[Tensor, ...]]:
    """One step on a latent image of 64×64."""
    torch.manual_seed(0)
    randomize(network := Denoiser())
    return network.eval(), (torch.randn(1, 4, 64, 64), torch.linspace(-1, 1, 64)[None])
