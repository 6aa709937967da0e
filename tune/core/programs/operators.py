"""Arg-reductions, scans and scatters as stages. Each takes the attributes of its operator."""

from __future__ import annotations

from fusetune.core.programs.arithmetic import number
from fusetune.core.programs.combiners import carried, fold, reduction
from fusetune.core.programs.nests import Nests, Tensor, Term, apply, are_inside
from fusetune.core.programs.values import SCANNED, SPATIAL
from fusetune.core.size import exact_quotient, most

_SCATTERED = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def arg_extremum(nests: Nests, x: Tensor, *, axis: int, largest: bool) -> Tensor:
    def element(at: list[Term]) -> Term:
        (step,) = nests.over([x.shape[axis]])
        position = step.astype("int32" if most(x.shape[axis]) < 2**31 else "int64")
        terms = x([*at[:axis], step, *at[axis + 1 :]]).value, position.value
        return Term(reduction("argmax" if largest else "argmin", *terms)[1]).astype("int64")

    return nests.define([1 if n == axis else size for n, size in enumerate(x.shape)], element)


def scan(
    nests: Nests, x: Tensor, *, multiplies: bool, length: int, inner: int, exclusive: bool
) -> Tensor:
    """Floats are accumulated in float64, as torch does."""
    planes = exact_quotient(x.shape[0], length * inner)
    (plane, column), (step,) = nests.over([planes, inner], SPATIAL), nests.over([length], SCANNED)
    at, dtype = [(plane * length + step) * inner + column], x.operand.dtype
    wide = "float64" if "float" in dtype else dtype
    total, start = Term(carried(0, wide)), number(multiplies, wide)
    following = apply("multiply" if multiplies else "add", total, x(at).astype(wide)).value
    found = fold([start] * 2, [following, total.value]) if exclusive else fold([start], [following])
    result = nests.temporary(x.shape, dtype)
    nests.end_stage(result.store(at, Term(found[-1])))
    return result


def scatter_lines(
    nests: Nests,
    *operands: Tensor,
    reduction: str,
    length: int,
    count: int,
    width: int,
) -> Tensor:
    """Copy the table, and apply the updates in order. A place outside the table is passed over."""
    table, places, updates = operands
    planes = exact_quotient(table.shape[0], length * width)
    result = nests.temporary(table.shape, table.operand.dtype)
    plane, line, column = nests.over([planes, length, width], SPATIAL)
    at = [(plane * length + line) * width + column]
    nests.end_stage(result.store(at, table(at)))

    (plane, column), (step,) = nests.over([planes, width], SPATIAL), nests.over([count], SCANNED)
    update = (plane * count + step) * width + column
    place = places([update if places.shape == updates.shape else plane * count + step])
    at = [(plane * length + place.clamped(0, length - 1)) * width + column]
    new = updates([update])
    new = apply(_SCATTERED[reduction], result(at), new) if reduction in _SCATTERED else new
    nests.end_stage(result.store(at, new, are_inside([place], [length]).value))
    return result
