"""Weights that are packed only as the module is written.

The passes see just a matrix's shape, and note how they join and reorder its columns. So a model's
weights are never all in memory in float32, however often it is imported.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.core.words import FORMS, PANEL, Form, decode, encode

_RUN_ELEMENTS = 1 << 16
"""So many weights are converted at a time, within a core's own cache."""


def _runs(columns: Array) -> Iterator[slice]:
    step = -(-_RUN_ELEMENTS // columns.shape[1])
    return (slice(start, start + step) for start in range(0, len(columns), step))


@dataclass(frozen=True, eq=False)
class Rounded:
    """One weight of the source, as [column, depth] in any float type, and its form to be."""

    name: str
    source: Array
    form: Form
    has_one_scale: bool = False
    given: Array | None = None
    """Its words, if the source has rounded it already."""

    def _encoded(self) -> Array:
        columns, depth = self.source.shape
        words = np.empty((columns, self.form.words(depth)), np.uint32)
        largest = float(np.abs(self.source).max()) if self.has_one_scale else None
        for run in _runs(self.source):
            if self.form.peak and not np.isfinite(self.source[run]).all():
                raise FusetuneError(f"{self.name} is not finite, so it cannot be {self.form.name}")
            words[run] = encode(self.source[run], self.form, largest)
        return words

    @cached_property
    def _integers(self) -> Array:
        """They are small, and slow to find."""
        return self._encoded()

    def words(self) -> Array:
        if self.given is not None:
            return self.given
        return self._integers if self.form.peak else self._encoded()

    def values(self) -> Array:
        """Return what the words stand for, in float32."""
        if self.form.bits == 32 or (self.form.bits == 16 and self.source.dtype == self.form.dtype):
            return self.source.astype(np.float32, copy=False)
        words, values = self.words(), np.empty(self.source.shape, np.float32)
        for run in _runs(self.source):
            values[run] = decode(words[run], self.form, self.source.shape[1])
        return values


def exact_form(columns: Array, allows_halves: bool) -> Form:
    """Return the narrowest that loses nothing. Many a checkpoint was trained in 16 bits."""

    def is_exact(form: Form) -> bool:
        runs = (columns[each] for each in _runs(columns))
        with np.errstate(over="ignore"):
            return columns.dtype == form.dtype or all(
                (x.astype(form.dtype) == x).all() for x in runs
            )

    narrow = [FORMS["bf16"], *[FORMS["fp16"]] * allows_halves]
    return next(filter(is_exact, narrow), FORMS["float32"])


@dataclass(frozen=True, eq=False)
class Matrix:
    """The columns of `parts`, side by side and then in `order`.

    Its shape is [depth, column], as a product takes it, or for a table the reverse.
    """

    parts: tuple[Rounded, ...]
    order: Array
    is_table: bool = False

    @staticmethod
    def of(part: Rounded, *, is_table: bool = False) -> Matrix:
        return Matrix((part,), np.arange(len(part.source)), is_table)

    @staticmethod
    def side_by_side(matrices: Sequence[Matrix]) -> Matrix:
        starts = np.cumsum([0, *(sum(len(p.source) for p in each.parts) for each in matrices)])
        order = [each.order + start for each, start in zip(matrices, starts, strict=False)]
        return Matrix(tuple(p for each in matrices for p in each.parts), np.concatenate(order))

    @property
    def form(self) -> Form:
        return self.parts[0].form

    @property
    def depth(self) -> int:
        return int(self.parts[0].source.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.order), self.depth) if self.is_table else (self.depth, len(self.order))

    @property
    def panels_shape(self) -> tuple[int, int, int]:
        return -(-len(self.order) // PANEL), self.form.words(self.depth), PANEL

    @property
    def key(self) -> Hashable:
        """Equal keys mean equal panels."""
        return self.parts, self.order.tobytes()

    def transposed(self) -> Matrix:
        return replace(self, is_table=not self.is_table)

    def reordered(self, order: Array) -> Matrix:
        return replace(self, order=self.order[order])

    def values(self) -> Array:
        columns = np.vstack([each.values() for each in self.parts])[self.order]
        return columns if self.is_table else columns.T

    def panels(self) -> Array:
        """Return the words as kernels take them. Their type is float32, whatever they hold."""
        first, *others = (each.words() for each in self.parts)
        words = np.vstack([first, *others]) if others else first
        panels = np.zeros(self.panels_shape, np.uint32)
        for panel, start in zip(panels, range(0, len(self.order), PANEL), strict=True):
            columns = self.order[start : start + PANEL]
            panel[:, : len(columns)] = words[columns].T
        return panels.view(np.float32)
