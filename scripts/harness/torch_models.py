"""A MODEL that torch can run, in the forms that the benchmark's peers take."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

from fusetune.core.arrays import Array
from fusetune.formats.manifest import Variant
from fusetune.frontends import builtin
from fusetune.frontends.python_source import load_attribute
from fusetune.frontends.torch.hugging_face import fixed_arguments, load_pretrained
from fusetune.frontends.torch.outputs import named_outputs


class _InOrder(nn.Module):
    """Takes and returns tensors in the order of the module that fusetune builds."""

    def __init__(self, network: nn.Module, names: Sequence[str], **fixed: object) -> None:
        super().__init__()
        self.network, self._names, self._fixed = network, names, fixed

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self._names, tensors, strict=True))
        return tuple(named_outputs(self.network(**given, **self._fixed)).values())


def torch_network(model: str, names: Sequence[str]) -> nn.Module:
    """`model` is a built-in name, hf:ORG/NAME, or FILE.py:NAME of a module or its factory."""
    if model in builtin.NAMES:
        return _InOrder(builtin.create(model), names).eval()
    if model.startswith("hf:"):
        network, *_ = load_pretrained(model.removeprefix("hf:"))
        return _InOrder(network, names, **fixed_arguments(network)).eval()
    found = load_attribute(*model.rsplit(":", 1))
    made = found if isinstance(found, nn.Module) else found()
    return _InOrder(made[0] if isinstance(made, tuple) else made, names).eval()


def export_onnx(
    model: str, inputs: Mapping[str, Array], path: Path, variant: Variant | None = None
) -> None:
    """The axes that follow the `variant`'s ranges are dynamic."""
    names, examples = list(inputs), tuple(map(torch.from_numpy, inputs.values()))
    dynamic = None
    if variant and variant.whole.ranges:
        named = {each.size: each.name for each in variant.whole.ranges}
        shapes = (enumerate(spec.shape) for spec in variant.whole.inputs)
        dynamic = (tuple({axis: named[n] for axis, n in each if n in named} for each in shapes),)
    network = torch_network(model, names)
    with redirect_stdout(sys.stderr):
        torch.onnx.export(
            network, examples, path, input_names=names, dynamic_shapes=dynamic, verbose=False
        )
