"""Refuses a recurrent layer whose steps follow a range, before torch takes minutes to unroll it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from fusetune.core.region import refusal, too_long
from fusetune.frontends.sizes import Sizing


def refuse_ranged_steps(module: nn.Module, sizing: Sizing, call: Callable[[Sizing], Any]) -> None:
    """`call` runs the module itself. What it raises is for the import to report."""
    layers = {name: each for name, each in module.named_modules() if isinstance(each, nn.RNNBase)}

    def steps_at(sizes: dict[str, int]) -> dict[str, int]:
        steps: dict[str, int] = {}

        def note(name: str, layer: Any, args: Any) -> None:
            if args and isinstance(x := args[0], torch.Tensor):
                steps[name] = x.shape[layer.batch_first and x.ndim == 3]

        with ExitStack() as hooks, suppress(Exception):
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
            call(sizing.at(sizes))
        return steps

    lowest = {each.name: each.low for each in sizing.ranges}
    fewest = steps_at(lowest) if layers and lowest else {}
    for each in sizing.ranges if fewest else ():
        for name, count in steps_at({**lowest, each.name: each.high}).items():
            if count != fewest.get(name, count):
                layer = f"its {type(layers[name]).__name__}{f' {name!r}' * bool(name)}"
                raise refusal([each], too_long(layer, fewest[name], count))
