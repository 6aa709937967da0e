"""A stretch of Dynamo's graph between cuts. It is recorded and planned for each form of inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fusetune.core.errors import summarize
from fusetune.integrations.torch_compile.cuts import cut, label
from fusetune.integrations.torch_compile.parts import Setting
from fusetune.integrations.torch_compile.plans import Plan
from fusetune.integrations.torch_compile.programs import Program
from fusetune.integrations.torch_compile.recording import Unrecordable, is_plain, record
from fusetune.integrations.torch_compile.session import BUILDING, Session

MOST_SHAPES = 64
_MOST_DEPTH = 40

_Run = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Source:
    """What the segments of a graph share. `frame` tells it from the session's other graphs.

    The `weights` have one form, which Dynamo's guards see to. `size` counts the graph's nodes, and
    `depth` the times that a recording has had it cut further.
    """

    session: Session
    frame: object
    weights: Collection[fx.Node]
    size: int
    depth: int = 0

    def segment(self, inputs: list[fx.Node], nodes: list[fx.Node], out: list[fx.Node]) -> Segment:
        return Segment(inputs, nodes, out, self)


class Segment:
    def __init__(
        self, inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node], source: Source
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._nodes, self._source = nodes, source
        self._eager = Program(inputs, nodes, outputs)
        self._varying = [i for i, node in enumerate(inputs) if node not in source.weights]
        weights = set(range(len(inputs))).difference(self._varying)
        self._setting = Setting(source.session, source.frame, len(nodes) / source.size, weights)
        self._runs: dict[object, _Run] = {}

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        key = tuple([_signature(args[position]) for position in self._varying])
        if (known := self._runs.get(key)) is not None:
            return known(args)
        if len(self._runs) >= MOST_SHAPES:
            return self._in_torch(args, f"it has been built for {MOST_SHAPES} shapes already")
        try:
            with BUILDING:
                if key not in self._runs:
                    self._runs[key] = self._specialized(args)
        except Exception as error:
            failure = summarize(error)
        else:
            return self._runs[key](args)
        # If the values are at fault, this raises eager's error, and the next call tries again.
        results = self._in_torch(args, f"recording it failed with {failure}")
        self._runs[key] = self._eager.run
        return results

    def _specialized(self, args: Sequence[Any]) -> _Run:
        source = self._source
        for each in args:
            if isinstance(each, torch.Tensor) and not is_plain(each):
                reason = f"it takes a {type(each).__name__} of the layout {each.layout}"
                return lambda args: self._in_torch(args, reason)
        try:
            return Plan(record(self._eager, args), self._setting).run
        except Unrecordable as error:
            if source.depth == _MOST_DEPTH:
                raise
            source.session.note(label(error.node), str(error))
            deeper = replace(source, depth=source.depth + 1)
            return cut(self.inputs, self._nodes, self.outputs, [error.node], deeper.segment).run

    def _in_torch(self, args: Sequence[Any], reason: str) -> list[Any]:
        results = self._eager.run(args)
        self._source.session.note(f"the graph from {label(self._nodes[0])} on", reason)
        return results


def _signature(value: Any) -> object:
    """Return all that a recording depends on."""
    if not isinstance(value, torch.Tensor):
        # This tells 1 from 1.0 and 0.0 from -0.0, and a NaN equals itself.
        return repr(value)
    if not is_plain(value):
        return type(value)
    return value.shape, value.stride(), value.dtype, value.device, value.is_conj(), value.is_neg()
