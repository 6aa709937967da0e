"""Small models that between them reach every template, for scripts/generated_code.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as f

from models.families import Model, model_of


def convolutions() -> Model:
    network = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 24, 3, padding=1), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.BatchNorm2d(24), nn.ReLU6()),
        *(nn.Conv2d(24, 20, 1, groups=4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 7)),
    )
    return model_of(lambda layers, x: layers(x), [network], (2, 3, 61, 61))


def towers() -> Model:
    """Equal layers are batched, unequal ones grouped, and those of one input merged."""

    def forward(layers: Sequence[nn.Module], x: Tensor, y: Tensor) -> Any:
        a, b, c, d, q, k = layers
        batched = [a(x[:, :8]).relu(), b(x[:, 8:]).relu(), x[:, :8].softmax(1), x[:, 8:].softmax(1)]
        grouped = [c(y), d(y.flip(1)[:, :2]), y.softmax(0), y.exp(), x.sigmoid()]
        return torch.cat([*batched, *grouped], 1), q(x) * k(x), x.T.contiguous() + 1

    sizes = (8, 5), (8, 5), (3, 7), (2, 9), (16, 4), (16, 4)
    return model_of(forward, [nn.ModuleList(nn.Linear(*each) for each in sizes)], (6, 16), (6, 3))


def attentions() -> Model:
    def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        attend, band = f.scaled_dot_product_attention, torch.ones(40, 40).tril(3).bool()
        return (
            attend(q, k, v),
            attend(q * 0.5, k, v, is_causal=True),
            attend(q, k, v, bias),
            attend(q, k, v, band & (bias[:, :, :1] > 0)),
            attend(q, k[:, :2], v[:, :2], enable_gqa=True, scale=0.3),
            (q @ k.mT / 5 + bias).softmax(-1) @ v,
        )

    return model_of(forward, [], *[(2, 4, 40, 24)] * 3, (2, 1, 40, 40))


def others() -> Model:
    def forward(norm: nn.Module, x: Tensor) -> Any:
        rows = norm(x + 1), (x * x).sum(1), x.var(0), x.log_softmax(1), x @ x.T
        return *rows, x.cumsum(1) * 2, *x.topk(3), x.argmax(0), x[x[:, 0].argsort()]

    return model_of(forward, [nn.LayerNorm(50)], (33, 50))


WITH_WEIGHTS: tuple[Callable[[], Model], ...] = convolutions, towers
ALL = *WITH_WEIGHTS, attentions, others
