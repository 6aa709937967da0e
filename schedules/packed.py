"""A packed matmul's operands, as the templates for any device see them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from fusetune.core.families import PackedMatmul, Rows
from fusetune.core.view import View
from fusetune.core.words import BLOCK, PANEL, Form
from fusetune.core.workload import Workload
from fusetune.schedules.row_operators import RowOperator
from fusetune.tir.statements import Index, ceil_div


def as_rows(view: View) -> View:
    return view.merge(len(view.axes) - 1, 1)


@dataclass(frozen=True)
class PackedProduct:
    workload: Workload

    @property
    def _family(self) -> PackedMatmul:
        return self.workload.attributes(PackedMatmul)

    @property
    def form(self) -> Form:
        return self._family.form

    @cached_property
    def left(self) -> View:
        return as_rows(self.workload.operands[0].view)

    @property
    def rows(self) -> int:
        return self.left.shape[0]

    @property
    def depth(self) -> int:
        return self.left.shape[1]

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, BLOCK)

    @property
    def panels(self) -> int:
        return self.workload.operands[1].shape[0]

    @property
    def columns(self) -> int:
        return self._family.columns(self.panels)

    @property
    def weight_bytes(self) -> int:
        return self.workload.operands[1].touched_bytes

    @cached_property
    def norm(self) -> RowOperator | None:
        op, epsilon = self._family.norm, self._family.epsilon
        return RowOperator(Rows(op, (0,), epsilon), View.dense([self.depth])) if op else None

    def position(self, panel: Index, word: Index) -> Index:
        """Return where that word of a panel's first column is."""
        return (panel * self.form.words(self.depth) + word) * PANEL
