"""Writes the graph of each of a decoder's entry points. All declare the same state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.export import ExportedProgram
from tvm import relax, te, tirx

from fusetune.core.errors import FusetuneError
from fusetune.core.matrix import Matrix
from fusetune.core.provenance import Provenance
from fusetune.core.signature import TensorSpec
from fusetune.core.state import CACHES, OF_SOURCE, POSITION, SOURCE_LENGTH, State
from fusetune.formats.manifest import Decoder
from fusetune.frontends.algebra.graph import new_state, set_start, set_state
from fusetune.frontends.algebra.indexing import require
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.frontends.algebra.trace import CURRENT, translating
from fusetune.frontends.torch.buffers import changed_buffers
from fusetune.frontends.torch.converters.caches import CachedLayer, Caches
from fusetune.frontends.torch.translate import WRAPPED, translate
from fusetune.tir.sizes import variable


@dataclass(frozen=True)
class Entries:
    """Each public method translates one exported program, given the entry point's inputs."""

    decoder: Decoder
    layers: Sequence[CachedLayer]
    matrices: Mapping[str, Matrix]
    vocabulary: int

    def tokens(self, program: ExportedProgram, inputs: list[Tensor]) -> list[Tensor]:
        (ids,), context, caches = inputs, self.decoder.context, self._state()
        with translating("the decoder"):
            start = caches.start
            require(start + ids.size, 0, context + 1, "the counts of all tokens")
            positions = emit_kernel("positions", _positions, start, count=ids.size, context=context)
            positions.below = context
            end = emit_kernel(
                "advance", _advance, start, ids, context=context, ids_below=self.vocabulary
            )
            set_state(start, end)
        with caches.in_use():
            return self._translated(program, [ids, positions])

    def step(self, program: ExportedProgram, inputs: list[Tensor]) -> list[Tensor]:
        """The model takes the conversations' tokens for one text, since only attention mixes them.

        The caller says where each conversation stands, and moves it on.
        """
        ids, starts, places, *lengths = inputs
        caches = replace(
            self._state(), start=starts, places=places, source_length=next(iter(lengths), None)
        )
        with translating("the decoder"):
            in_a_row = [each.reshape([1, ids.size]) for each in (ids, starts)]
        if buffers := list(changed_buffers(program).values()):
            raise FusetuneError(
                f"the model changes its buffer {buffers[0].removeprefix(f'{WRAPPED}.')!r} as it "
                "runs, and a step keeps only the caches apart; leave out --batch"
            )
        with caches.in_use():
            return self._translated(program, in_a_row)

    def source(self, program: ExportedProgram, inputs: list[Tensor]) -> list[Tensor]:
        """It begins a new conversation, and has no outputs."""
        caches, results = self._state(), self._translated(program, inputs)
        pairs = zip(self.layers, caches.tensors, strict=True)
        kept = [each for layer, own in pairs if not layer.family.appends for each in own]
        with translating("the encoder"):
            for cache, result in zip(kept, results, strict=True):
                set_start(cache, result)
            assert caches.source_length is not None
            set_state(caches.start, Tensor(np.array(0, np.int64)))
            set_state(caches.source_length, Tensor(results[0].shape[1]))
        return []

    def _state(self) -> Caches:
        def count(name: str) -> Tensor:
            return new_state(State(TensorSpec(name, (), "int64"), np.array(0, np.int64)))

        def pair(number: int, layer: CachedLayer) -> tuple[Tensor, Tensor]:
            room = self.decoder.context if layer.family.appends else self.decoder.source
            name = f"{number}{'' if layer.family.appends else OF_SOURCE}"
            keys, values = (
                new_state(State(TensorSpec(kind + name, (layer.shared, room, n), "float32")))
                for kind, n in zip(CACHES, (layer.depth, layer.features), strict=True)
            )
            return keys, values

        start, length = count(POSITION), count(SOURCE_LENGTH) if self.decoder.source else None
        return Caches(self.layers, [pair(*each) for each in enumerate(self.layers)], start, length)

    def _translated(self, program: ExportedProgram, inputs: list[Tensor]) -> list[Tensor]:
        weights = {f"{WRAPPED}.{name}.weight": _deferred(m) for name, m in self.matrices.items()}
        return translate(program, inputs, weights)


def _deferred(matrix: Matrix) -> Tensor:
    var = relax.Var("weights", relax.TensorType(list(matrix.shape), "float32"))
    CURRENT.get().provenance[var] = Provenance((matrix.parts[0].name,), matrix=matrix)
    return Tensor(var)


def _positions(start: Any, count: int, context: int) -> Any:
    shape = [variable(1), variable(count)]
    return te.compute(shape, lambda _, token: tirx.min(start() + token, context - 1), "positions")


def _advance(start: Any, ids: Any, context: int, ids_below: int) -> Any:
    """A call that is refused leaves the position as it was, and so the state."""
    token, end = te.reduce_axis((0, ids.shape[1])), start() + ids.shape[1]
    is_valid = tirx.all(end <= context, ids[0, token] >= 0, ids[0, token] < ids_below)
    return te.compute((), lambda: te.min(tirx.Select(is_valid, end, start()), token), "advance")
