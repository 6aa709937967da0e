"""MobileNetV2 at width 1.0."""

from torch import nn

from fusetune.frontends.builtin.convnet import Classifier, Residual, conv_norm

# The expansion, output channels, blocks and first stride of each stage.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _inverted_residual(inputs: int, outputs: int, expansion: int, stride: int) -> nn.Module:
    wide, adds_input = inputs * expansion, stride == 1 and inputs == outputs
    layers = [conv_norm(inputs, wide, 1), nn.ReLU6()] if expansion > 1 else []
    layers += [conv_norm(wide, wide, 3, stride, groups=wide), nn.ReLU6()]
    layers += [conv_norm(wide, outputs, 1, last=adds_input)]
    return Residual(layers, nn.Identity()) if adds_input else nn.Sequential(*layers)


class MobileNetV2(Classifier):
    def __init__(self) -> None:
        channels = 32
        layers: list[nn.Module] = [conv_norm(3, channels, 3, 2), nn.ReLU6()]
        for expansion, width, depth, stride in _STAGES:
            for block in range(depth):
                layers.append(
                    _inverted_residual(channels, width, expansion, 1 if block else stride)
                )
                channels = width
        super().__init__([*layers, conv_norm(channels, 1280, 1), nn.ReLU6()], 1280)
