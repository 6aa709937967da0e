"""Exports a language model of transformers: its decoder, and its encoder if it has one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from fusetune.core.errors import FusetuneError
from fusetune.core.region import Region
from fusetune.frontends.sizes import Sizing
from fusetune.frontends.torch.alike import Outlined
from fusetune.frontends.torch.decoder_calls import Attending, encoded, logits_at
from fusetune.frontends.torch.modules import export_calls
from fusetune.frontends.torch.traces import Trace
from fusetune.frontends.torch.translate import WRAPPED, decompose

_EXAMPLE_TOKENS = 3


class _Tokens(torch.nn.Module):
    def __init__(self, model: Any, of_each: bool) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self._of_each = of_each

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> Any:
        numbers = itertools.count()

        def attend(asked: Attending) -> Any:
            new = (asked.k, asked.v) if asked.family.appends else (None, None)
            return torch.ops.fusetune.cached_attention(
                asked.q, *new, next(numbers), asked.v.shape[3]
            )

        return (logits_at(getattr(self, WRAPPED), ids, positions, attend, of_each=self._of_each),)


class _Source(torch.nn.Module):
    """The decoder is run only for its layers to show their keys and values of the source."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)

    def forward(self, source: torch.Tensor) -> Any:
        model, results = getattr(self, WRAPPED), list[torch.Tensor]()

        def attend(asked: Attending) -> Any:
            results.extend(() if asked.family.appends else (asked.k[0], asked.v[0]))
            return asked.stand_in()

        first = torch.zeros(1, 1, dtype=torch.int64)
        logits_at(model, first, first, attend, states=encoded(model, source))
        return tuple(results)


def export_decoder(model: Any, *, of_each: bool) -> ExportedProgram:
    """The program takes ids and positions of any one length. It gives the logits after the last
    token, or those of each.
    """
    positions = torch.arange(_EXAMPLE_TOKENS)[None]
    examples, axes = (torch.zeros_like(positions), positions), ({1: Dim.AUTO}, {1: Dim.AUTO})
    with _with_first_frequencies(model):
        return decompose(export_calls(_Tokens(model, of_each), examples, axes))


def export_encoder(model: Any, sizing: Sizing) -> ExportedProgram:
    """The program gives the keys and the values of each layer that attends to the source."""
    (spec,) = sizing.inputs
    example = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype))
    with _with_first_frequencies(model):
        axes = ({1: Dim.AUTO},) if sizing.ranges else None
        return decompose(export_calls(_Source(model), (example,), axes))


def require_guards(program: ExportedProgram, sizing: Sizing, inputs: int) -> None:
    """It was exported for a few tokens, and has so many `inputs` of their shape."""
    ranges = tuple(replace(each, low=max(each.low, 2)) for each in sizing.box)
    (name,), region = (each.name for each in ranges), Region(ranges)
    given = replace(sizing, declared=(replace(sizing.declared[0], shape=(1, name)),) * inputs)
    if not (truths := Trace(program, Outlined.of, given).truths(region)).all():
        raise FusetuneError(
            f"the model computes something else at {region.first(~truths)} than for a few tokens, "
            "which a decoder cannot follow; build it for fewer"
        )


@contextmanager
def _with_first_frequencies(model: Any) -> Iterator[None]:
    """Meanwhile, rotary embeddings keep the frequencies of a short text, whatever the positions.

    Some kinds would choose them anew in each call. `check_steady` finds where that matters.
    """
    kinds = {each: each.rope_type for each in model.modules() if hasattr(each, "rope_type")}
    for module, kind in kinds.items():
        module.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
        for name, first in list(module.named_buffers(recurse=False)):
            if name.endswith("original_inv_freq"):
                setattr(module, name.replace("original_", ""), first.clone())
    try:
        yield
    finally:
        for module, kind in kinds.items():
            module.rope_type = kind
