"""Random weights that keep a network's activations near unit size."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn


class ResidualNorm(nn.BatchNorm2d):
    """The norm that ends a residual branch. It gets a small scale, so that sums stay bounded."""


def randomize(network: nn.Module) -> None:
    """Draw every weight and statistic. NumPy's generator gives the same on every processor."""
    rng = np.random.default_rng(0)

    def put(tensor: torch.Tensor | None, values: ArrayLike) -> None:
        if tensor is not None:
            tensor.data.copy_(torch.as_tensor(values))

    def normal(tensor: torch.Tensor | None, deviation: float) -> None:
        if tensor is not None:
            put(tensor, rng.standard_normal(tuple(tensor.shape), np.float32) * deviation)

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            # A ReLU halves the power of what a convolution gives.
            gain = 1.6 if isinstance(layer, nn.Conv2d) else 1.0
            normal(layer.weight, (gain / layer.weight[0].numel()) ** 0.5)
            normal(layer.bias, 0.1)
        elif isinstance(layer, nn.Embedding):
            normal(layer.weight, 1.0)
        elif isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            scale, size = 0.4 if isinstance(layer, ResidualNorm) else 1.0, layer.weight.numel()
            put(layer.weight, scale * rng.uniform(0.8, 1.2, size))
            normal(layer.bias, 0.1)
            if isinstance(layer, nn.BatchNorm2d):
                normal(layer.running_mean, 0.1)
                put(layer.running_var, rng.uniform(0.8, 1.2, size))
