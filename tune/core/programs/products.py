"""The stages that are products of matrices, which a lower precision may round."""

from __future__ import annotations

from fusetune.core.programs.stages import Stage, most_points
from fusetune.core.programs.values import REDUCED, Value
from fusetune.core.size import most

_FRAGMENT = 16


def factors_of(stage: Stage) -> tuple[Value, Value] | None:
    """Return them if its one reduction sums their products, and each has an axis of its own."""
    if len(stage.reductions) != 1 or most_points(stage.of_kind(REDUCED)) < _FRAGMENT:
        return None
    (total,) = stage.reductions
    if (total.op, total.dtype, total.args[0].op) != ("sum", "float32", "multiply"):
        return None
    a, b = total.args[0].args
    own = ((x.axes - y.axes).intersection(stage.kept) for x, y in ((a, b), (b, a)))
    is_wide = all(any(most(axis.extent) >= _FRAGMENT for axis in axes) for axes in own)
    return (a, b) if is_wide else None
