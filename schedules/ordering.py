"""What the templates for sorts and top-k share, on any device."""

from __future__ import annotations

from functools import cached_property

from fusetune.core import families
from fusetune.core.size import exact_quotient
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.template import D, Knobs, Template

LAST = 2**63 - 1
"""The entry that comes after all others."""


def _matrix(view: View, length: int) -> View | None:
    return view.reshape([exact_quotient(view.shape[0], length), length])


class Ordering(Template[D]):
    """Gives the places of each row's first `count` values, which have 32 bits.

    An entry is a value's key above its place, so entries order as the results must.
    """

    computes = (families.Generic,)

    @classmethod
    def accepts(cls, workload: Workload, device: D) -> bool:
        family, (x, *_) = workload.attributes(families.Generic), (*workload.operands, None)
        if family.op != "order" or x is None or x.dtype not in ("float32", "int32"):
            return False
        sizes = family.details["attrs"]["length"], family.details["attrs"]["count"]
        is_fixed = all(isinstance(each, int) and each < 2**30 for each in sizes)
        return is_fixed and _matrix(x.view, sizes[0]) is not None and not workload.epilogue

    def fits_ranges(self, knobs: Knobs) -> bool:
        return self.accepts(self.workload, self.device)

    @cached_property
    def _attributes(self) -> tuple[int, int, bool]:
        own = self.workload.attributes(families.Generic).details["attrs"]
        return own["length"], own["count"], own["largest"]

    @property
    def _rows(self) -> int:
        return self.workload.operands[0].shape[0] // self._attributes[0]

    @property
    def _source(self) -> View:
        view = self.workload.operands[0].view
        return _matrix(view, self._attributes[0]) or view
