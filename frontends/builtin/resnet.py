"""ResNets. The bottleneck strides in its 3×3 convolution, as in version 1.5."""

from collections.abc import Callable, Sequence

from torch import nn

from fusetune.frontends.builtin.convnet import Classifier, Residual, conv_norm


def _basic(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [
        conv_norm(inputs, outputs, 3, stride),
        nn.ReLU(),
        conv_norm(outputs, outputs, 3, last=True),
    ]


def _bottleneck(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    narrow = outputs // 4
    return [
        conv_norm(inputs, narrow, 1),
        nn.ReLU(),
        conv_norm(narrow, narrow, 3, stride),
        nn.ReLU(),
        conv_norm(narrow, outputs, 1, last=True),
    ]


def _resnet(
    branch: Callable[[int, int, int], list[nn.Module]], first_width: int, depths: Sequence[int]
) -> nn.Module:
    channels = 64
    layers: list[nn.Module] = [conv_norm(3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        width = first_width << stage
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            shortcut = nn.Identity() if channels == width else conv_norm(channels, width, 1, stride)
            layers += [Residual(branch(channels, width, stride), shortcut), nn.ReLU()]
            channels = width
    return Classifier(layers, channels)


def resnet18() -> nn.Module:
    return _resnet(_basic, 64, (2, 2, 2, 2))


def resnet50() -> nn.Module:
    return _resnet(_bottleneck, 256, (3, 4, 6, 3))
