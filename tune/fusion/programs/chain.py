"""Lets a sum of exponentials start before the maximum that it subtracts is known.

    m = max over j of x[j];   s = sum over j of exp(x[j] − m) g[j]

goes through the row twice. In blocks b, each with a maximum of its own, it goes through it once:

    p[b] = max of the block;  q[b] = its sum of exp(x[j] − p[b]) g[j]
    s = sum over b of q[b] exp(p[b] − m)

The last sum is a `rescaled` one, so no row is ever kept, and threads can share a single one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from fusetune.core.programs.arithmetic import apply, cast, linear, load, substituted
from fusetune.core.programs.axes import tidied
from fusetune.core.programs.combiners import reduction
from fusetune.core.programs.stages import Stage, Stages, is_sink, temporaries_of, writers
from fusetune.core.programs.values import REDUCED, Value, axis, in_order
from fusetune.fusion.programs.factor import factors_of, product_of, stored_flat
from fusetune.fusion.programs.inline import inlined, simplified

_BLOCKS = sorted(range(128, 2049), key=lambda n: (n % 16 > 0, abs(n - 512)))
"""The lengths that a block may have, the best first."""
_FEWEST_BLOCKS = 4


class _NoChain(Exception):
    pass


def chained(stages: Stages) -> Stages | None:
    """Return the same flat `stages` in blocks, if some have this form."""
    for first in stages:
        if [(each.op, each.dtype) for each in first.reductions] in (
            [("peak", "float32")],
            [("max", "float32")],
        ):
            try:
                return _Chain(stages, first).stages()
            except _NoChain:
                continue
    return None


class _Chain:
    """Its links are the `first` stage, and the sums over the same row that wait for that."""

    def __init__(self, stages: Stages, first: Stage) -> None:
        self._stages, self._first, self._length = stages, first, first.inner[0].extent
        self._outputs = writers(stages).keys() - temporaries_of(stages)
        self._numbers: Iterator[int] = count(1 + max(n for s in stages for n in s.read | s.written))
        self._block = _block_of(first)
        self._early: dict[Stage, int] = {}
        """Each new stage as if it wrote the buffer −1, with the one that it does write."""

    def stages(self) -> Stages:
        waited: set[int] = set()
        links: dict[Stage, None] = {}
        done: list[Stage] = []
        for stage in self._stages:
            is_link = stage is self._first or bool(stage.read & waited and self._has_row(stage))
            if is_link:
                stage = _with_inside(stage, [each for each in links if not each.inner])
                known = len(self._early)
                stage = self._in_blocks(stage, waited) if stage.inner else stage
                done += [s.renumbered({-1: n}) for s, n in self._early.items()][known:]
                stage = _with_inside(stage, [each for each in links if each.inner and stage.inner])
                if not stage.inner and is_sink(stage, temporaries_of(self._stages)):
                    raise _NoChain
                links[stage] = None
                waited |= stage.written
            done.append(stage)
        if len(links) < 2:
            raise _NoChain
        return simplified(done, self._outputs)

    def _has_row(self, stage: Stage) -> bool:
        """Tell whether it is a reduction of the row, or a map that may lead to one."""
        is_alike = [each.extent for each in stage.inner] == [self._length]
        return not stage.is_ordered and (is_alike or not stage.inner)

    def _in_blocks(self, stage: Stage, waited: set[int]) -> Stage:
        (row,), free = stage.inner, len(stage.axes)
        blocks = axis(REDUCED, free, self._length // self._block)
        steps = axis(REDUCED, free + 1, self._block)
        place = {row: linear([(blocks, self._block), (steps, 1)])}
        axes = [*stage.kept, blocks, steps]

        def total(each: Value) -> Value:
            (term,) = substituted(each.args, place)
            if stage is self._first:
                return reduction(each.op, self._stored(axes, term, each.op))[0]
            if (each.op, each.dtype) != ("sum", "float32"):
                raise _NoChain
            return self._corrected(axes, term, waited)

        if any(len(each.args) > 1 for each in stage.reductions):
            raise _NoChain
        return tidied(stage.over(axes[:-1], {each: total(each) for each in stage.reductions}))

    def _corrected(self, axes: Sequence[Value], term: Value, waited: set[int]) -> Value:
        def waits(value: Value) -> bool:
            return any(each.op == "load" and each.detail in waited for each in in_order([value]))

        factors = factors_of(term, inverting=waits)
        outside = [each for each in factors if waits(each) and axes[-1] not in each.axes]
        late = [each for each in factors if waits(each) and axes[-1] in each.axes]
        if [(each.op in ("exp", "decay"), each.args[0].op) for each in late] != [
            (True, "subtract")
        ]:
            raise _NoChain
        x, shift = late[0].args[0].args
        if waits(x) or axes[-1] in shift.axes:
            raise _NoChain
        # An infinite maximum would turn its whole block into NaNs.
        largest, peak = (
            np.finfo(np.float32).max,
            self._stored(axes, x, self._first.reductions[0].op),
        )
        peak = apply("minimum", apply("maximum", peak, -largest), largest)
        weights = self._stored(axes, apply(late[0].op, apply("subtract", x, peak)))
        part = product_of([weights, *(each for each in factors if not waits(each))])
        wide = (cast(each, "float64") for each in (peak, self._stored(axes, part, "sum")))
        level, whole = reduction("rescaled", *wide)
        factor = apply("exp", apply("subtract", level, cast(shift, "float64")))
        return product_of([cast(apply("multiply", whole, factor), "float32"), *outside])

    def _stored(self, axes: Sequence[Value], value: Value, op: str | None = None) -> Value:
        """Compute it in a new stage. With `op`, that reduces each block."""
        kept = [each for each in axes if each in value.axes and not (op and each is axes[-1])]
        result = reduction(op, value)[0] if op else value
        stage, read = stored_flat(result, kept, axes[-1:] if op else [], -1)
        if stage not in self._early:
            self._early[stage] = next(self._numbers)
        return load(self._early[stage], read.dtype, read.indices)


def _block_of(first: Stage) -> int:
    length = first.inner[0].extent
    if len(first.inner) == 1 and isinstance(length, int):
        for each in _BLOCKS:
            if length % each == 0 and length >= _FEWEST_BLOCKS * each:
                return each
    raise _NoChain


def _with_inside(reader: Stage, writers: Sequence[Stage]) -> Stage:
    for writer in reversed(writers):
        if reader.read & writer.written:
            if (both := inlined(writer, reader)) is None:
                raise _NoChain
            reader = both
    return reader
