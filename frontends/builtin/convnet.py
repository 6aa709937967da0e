"""The parts that the image classifiers share."""

from collections.abc import Sequence

from torch import Tensor, nn

from fusetune.frontends.builtin.weights import ResidualNorm


def conv_norm(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, *, last: bool = False
) -> nn.Sequential:
    """A convolution that pads to keep the size, and its norm. `last` ends a residual branch."""
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, (ResidualNorm if last else nn.BatchNorm2d)(outputs))


class Residual(nn.Module):
    def __init__(self, branch: Sequence[nn.Module], shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total


class Classifier(nn.Module):
    """Feature layers, a global average and a linear layer to 1,000 classes."""

    def __init__(self, layers: Sequence[nn.Module], channels: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(channels, 1000)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(x))
        return logits
