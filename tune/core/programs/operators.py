"""Operators whose TIR has statements, as stages. Each takes the attributes of its operator."""

from __future__ import annotations

from fusetune.core.programs.arithmetic import number
from fusetune.core.programs.combiners import carried, fold, reduction
from fusetune.core.programs.nests import ZERO, Nests, Tensor, Term, apply, are_inside, select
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
    result = nests.temporary(x.shape, x(at).value.dtype)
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


def extremes(nests: Nests, x: Tensor) -> Tensor:
    """The least value and the greatest, in one pass."""
    value, ends = x(nests.over(x.shape or [1])[: len(x.shape)]).astype("int64"), []
    for op in ("min", "max"):
        ends.append((nests.temporary([], "int64"), Term(reduction(op, value.value)[0])))
    nests.end_stage(*(each.store([], total) for each, total in ends))
    (least, _), (greatest, _) = ends
    return nests.define([2], lambda at: select(at[0] < 1, least([]), greatest([])))


def running_extreme(nests: Nests, x: Tensor, *, length: int, largest: bool, places: bool) -> Tensor:
    """Of equals the last one wins, and a NaN beats all."""
    (row,) = nests.over([exact_quotient(x.shape[0], length)], SPATIAL)
    (step,) = nests.over([length], SCANNED)
    new = x([row * length + step])
    olds = [Term(carried(0, new.value.dtype)), Term(carried(1, "int64"))]
    wins = apply("or", new >= olds[0] if largest else new <= olds[0], apply("isnan", new))
    steps = [select(wins, own, old).value for own, old in zip((new, step), olds, strict=True)]
    starts = [x([row * length]).value, number(0)]
    found = fold(starts[: 1 + places], steps[: 1 + places])[-1]
    result = nests.temporary(x.shape, found.dtype)
    nests.end_stage(result.store([row * length + step], Term(found)))
    return result


def bisect(nests: Nests, rows: Tensor, values: Tensor, *, length: int, right: bool) -> Tensor:
    """Every search takes as many steps as the longest, so that vectors can take several."""
    count = exact_quotient(rows.shape[0], length)
    row, column = nests.over([count, each := exact_quotient(values.shape[0], count)], SPATIAL)
    wanted, low, high = values([row * each + column]), ZERO, ZERO + length
    for _ in range(most(length).bit_length()):
        middle = apply("right_shift", low + high, 1)
        found = rows([row * length + middle.clamped(0, length - 1)])
        is_before = found > wanted if right else found >= wanted
        # Once low has reached high, neither moves.
        low = select(is_before, low, apply("minimum", middle + 1, high))
        high = select(is_before, middle, high)
    result = nests.temporary(values.shape, "int64")
    nests.end_stage(result.store([row * each + column], low))
    return result
