"""The models of records-1-families.jsonl and of the modules beside it, with their options."""

import numpy as np
import torch
from language_models import language_model
from networks import Function
from torch import nn


def seeded(network, *shapes, dtype=torch.float32):
    # This generator's stream is the one that NumPy keeps for good.
    rng = np.random.RandomState(0)
    for weights in network.parameters():
        weights.data = torch.tensor(rng.normal(0, 0.3, weights.shape)).float()
    inputs = tuple(torch.tensor(rng.normal(0, 1, shape)).to(dtype) for shape in shapes)
    return network.to(dtype).eval(), inputs


def integers():
    layers = nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 32)
    return *seeded(nn.Sequential(*layers), (2, 8, 6, 6)), {"precision": "int8"}


def others():
    def forward(conv, one, other, image, a, b):
        return conv(image), one(a), other(b), (a.mT * 2).tanh().sin()

    network = Function(forward, nn.Conv2d(32, 32, 3), nn.Linear(8, 6), nn.Linear(5, 7))
    return *seeded(network, (1, 32, 18, 18), (4, 8), (3, 5)), {}


def decoder():
    model = language_model(num_hidden_layers=1, hidden_size=48, intermediate_size=32)
    return model, None, {"context": 16, "quantize": "int4"}


def lengths():
    return *seeded(Function(lambda x: x[x[:, 0] > 0].tanh()), (9, 4)), {}


def halves():
    return *seeded(nn.Sequential(nn.Linear(8, 12), nn.GELU()), (5, 8), dtype=torch.bfloat16), {}
