"""Networks beyond the built-in ones, with seeded random weights, for scripts/bench.py.

python scripts/bench.py scripts/models/architectures.py:convnext
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fusetune.frontends.builtin.weights import randomize

Example = tuple[nn.Module, tuple[Tensor, ...]]


def _example(network: nn.Module, *shape: int) -> Example:
    randomize(network)
    return network.eval(), (torch.randn(shape, generator=torch.Generator().manual_seed(0)),)


@contextmanager
def _seeded() -> Iterator[None]:
    """For weights that `randomize` leaves alone, since each engine makes the network again."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def convnext() -> Example:
    """ConvNeXt-T, with its branches scaled as a trained one's are, and not to nothing."""
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.3)
    return _example(transformers.ConvNextForImageClassification(config), 1, 3, 224, 224)


def efficientnet() -> Example:
    """EfficientNet-B0."""
    config = transformers.EfficientNetConfig(
        num_labels=1000, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    )
    network = transformers.EfficientNetForImageClassification(config)
    # Its own spelling of this mean, a window far larger than the image, is refused by OpenVINO.
    network.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return _example(network, 1, 3, 224, 224)


@_seeded()
def swin() -> Example:
    """Swin-T. torch cannot export it to ONNX with its default attention."""
    config = transformers.SwinConfig(num_labels=1000, attn_implementation="eager")
    return _example(transformers.SwinForImageClassification(config), 1, 3, 224, 224)


def regnet() -> Example:
    """RegNetX-1.6GF, whose 3×3 convolutions are in groups of 24 channels."""
    sizes: dict[str, Any] = {"depths": [2, 4, 10, 2], "hidden_sizes": [72, 168, 408, 912]}
    config = transformers.RegNetConfig(num_labels=1000, groups_width=24, layer_type="x", **sizes)
    return _example(transformers.RegNetForImageClassification(config), 1, 3, 224, 224)


@_seeded()
def detr() -> Example:
    """DETR with a ResNet-50, on 480×480."""
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_indices=[4]))
    return _example(transformers.DetrForObjectDetection(config), 1, 3, 480, 480)


def _twice(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.downs = nn.ModuleList(map(_twice, (3, *widths), widths))
        rising = widths[-2::-1]
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in rising)
        self.merges = nn.ModuleList(_twice(2 * n, n) for n in rising)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.downs:
            x = down(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.ups, self.merges, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], dim=1))
        mask: Tensor = self.head(x)
        return mask


@_seeded()
def unet() -> Example:
    """A U-Net of five levels, which doubles its images by transposed convolutions."""
    return _example(UNet(), 1, 3, 256, 256)


def wide_mlp() -> Example:
    """Four 4096×4096 layers at batch 1, whose time is that of reading their weights."""
    layers = (each for _ in range(4) for each in (nn.Linear(4096, 4096), nn.ReLU()))
    return _example(nn.Sequential(*layers), 1, 4096)


class _Prefill(nn.Module):
    """Reads a prompt, and gives the logits of the token after it. It keeps no cache."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: Tensor) -> Tensor:
        logits: Tensor = self.network(input_ids, use_cache=False, logits_to_keep=1).logits
        return logits


def llama_1b(**changes: int) -> Example:
    """The shape of Llama 3.2 1B, which has 1.24 billion weights, on a prompt of 128 tokens."""
    settings: dict[str, Any] = {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    }
    config = transformers.LlamaConfig(**settings | changes)
    randomize(network := _Prefill(transformers.LlamaForCausalLM(config)))
    seeded = torch.Generator().manual_seed(0)
    return network.eval(), (torch.randint(config.vocab_size, (1, 128), generator=seeded),)
