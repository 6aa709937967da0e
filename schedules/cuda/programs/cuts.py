"""Cuts a program's stages into launches. What passes between two lies in global memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from math import prod

from fusetune.core.precision import FULL, Precision
from fusetune.core.programs.arithmetic import linear, load, store
from fusetune.core.programs.bounds import bounds
from fusetune.core.programs.stages import Stage, Stages, temporaries_of, writers
from fusetune.core.programs.tiles import Tiler
from fusetune.core.programs.values import SPATIAL, Value, Whole, axis
from fusetune.schedules.cuda.programs.scans import digits_for, in_digits
from fusetune.schedules.cuda.programs.scatters import is_worth_spreading, spread

_FIRST_ADDED, _FLAT = 1 << 10, 1 << 11
"""The buffers that this adds are numbered from here, and a temporary's flat copy so much higher."""

Scratch = Mapping[int, tuple[str, Whole]]
"""The type and the size of each buffer that a launch leaves for a later one."""


@dataclass(frozen=True, eq=False)
class Piece:
    """The stages of one launch. `numbers` says which of the program's each of them stems from."""

    tiler: Tiler
    numbers: Mapping[Stage, int]
    scratch: Scratch
    precision: Precision = FULL


class Cuttable:
    """A program with its scans and scatters spread over threads, as suits the `typical` sizes.

    A launch must end after each stage in `forced`.
    """

    def __init__(self, stages: Stages, typical: Stages, precision: Precision) -> None:
        self._precision = precision
        self.stages, self.forced, numbers = list[Stage](), set[int](), count(_FIRST_ADDED)
        temporaries, sources = temporaries_of(stages), writers(stages)
        self._shapes = {n: [a.extent for a in sources[n].kept] for n in temporaries}
        for stage, like in zip(stages, typical, strict=True):
            own, first = [stage], len(self.stages)
            if bases := digits_for(like):
                own = in_digits(stage, bases, numbers)
                self._shapes |= {n: [a.extent for a in s.kept] for s in own[:-1] for n in s.written}
            elif is_worth_spreading(like):
                own, size = spread(stage, numbers), bounds(stage.stores[0].indices[0])[1] + 1
                self._shapes |= {n: [size] for each in own[:-1] for n in each.written}
            self.stages += own
            if stage.scatters:
                self.forced |= {*range(first - 1, len(self.stages))}
            elif bases and stage.written & temporaries:
                self.forced.add(len(self.stages) - 1)
        self.piece = cache(self._piece)

    def _piece(self, first: int, stop: int) -> Piece:
        own = self.stages[first:stop]
        written = writers(own).keys()
        inside = {n for each in own for n in each.read if n in written and n in self._shapes}
        later = {n for each in self.stages[stop:] for n in each.read}
        numbers, scratch = dict[Stage, int](), dict[int, tuple[str, Whole]]()
        for number, stage in enumerate(own, first):
            leaving = [x for x in stage.stores if x.detail in later and x.detail in self._shapes]
            scratch |= {_FLAT + x.detail: (x.dtype, prod(self._shapes[x.detail])) for x in leaving}
            # A stage serves either its block's readers or a later launch, whose tiles differ.
            is_read_here = not stage.written.isdisjoint(inside)
            numbers[self._flat(stage, inside | stage.written if is_read_here else inside)] = number
            if is_read_here and leaving:
                numbers[self._copy(stage, leaving)] = number
        outputs = frozenset(written - self._shapes)
        return Piece(Tiler(tuple(numbers), outputs), numbers, scratch, self._precision)

    def _position(self, buffer: int, indices: Sequence[Value]) -> list[Value]:
        shape = self._shapes[buffer]
        return [linear((each, prod(shape[n + 1 :])) for n, each in enumerate(indices))]

    def _flat(self, stage: Stage, staying: set[int]) -> Stage:
        def change(value: Value, args: tuple[Value, ...]) -> Value | None:
            if value.op not in ("load", "store") or (buffer := value.detail) not in self._shapes:
                return None
            if buffer in staying:
                return None
            first = len(args) - len(value.indices)
            flat = (*args[:first], *self._position(buffer, args[first:]))
            return Value.of(value.op, value.dtype, flat, _FLAT + buffer)

        return stage.rewritten(change)

    def _copy(self, stage: Stage, stores: Sequence[Value]) -> Stage:
        axes = [axis(SPATIAL, *each.detail) for each in stage.kept]
        copies = (
            store(_FLAT + x.detail, load(x.detail, x.dtype, axes), self._position(x.detail, axes))
            for x in stores
        )
        return Stage(tuple(axes), tuple(copies))
