"""Turns a running sum or product into stages that many threads can share.

The scanned index is written in digits. From the last digit up, each stage totals one digit away.
From the first digit down, each then scans one digit, starting at the total of all before it:

    t[i] = sum over j of x[8 i + j]
    u[i] = t[0] + ... + t[i - 1]
    y[8 i + j] = u[i] + x[8 i] + ... + x[8 i + j]
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from fusetune.core.programs.arithmetic import apply, linear, load, rewritten, store, substituted
from fusetune.core.programs.combiners import carried, fold, reduction
from fusetune.core.programs.stages import Stage, most_points
from fusetune.core.programs.values import REDUCED, SCANNED, SPATIAL, Value, axis, in_order
from fusetune.core.size import exact_quotient, magnitude, most
from fusetune.tir.statements import ceil_div

_TOTALS = {"add": "sum", "multiply": "prod"}
_RUN, _BASE, _MOST_SERIAL = 4, 32, 64
"""The last digit along a row, which is one access of floats; any other; and the first."""
_IN_A_BLOCK = 8192
"""A longer row's totals go through global memory, so it has half as many."""
_ENOUGH_COLUMNS = 1 << 15


def _recurrence(stage: Stage) -> tuple[str, Value] | None:
    """Return the operator and the term, if it is a plain scan. An exclusive one lags a step."""
    if len(stage.of_kind(SCANNED)) != 1 or len({each.args for each in stage.reductions}) != 1:
        return None
    args = stage.reductions[0].args
    step, *lagging = args[len(args) // 2 :]
    total = carried(0, step.dtype)
    if total not in step.args:
        return None
    op, terms = step.op, [each for each in step.args if each is not total]
    if op == "linear":
        op, terms = "add", [linear([(step, 1), (total, -1)])]
    if op not in _TOTALS or len(terms) != 1 or lagging not in ([], [total]):
        return None
    return None if any(each.op == "carried" for each in in_order(terms)) else (op, terms[0])


def _is_along_rows(stage: Stage) -> bool:
    return any(magnitude(x.indices[-1].linear[0].get(stage.inner[0], 0)) == 1 for x in stage.stores)


def digits_for(stage: Stage) -> tuple[int, ...]:
    """Return the base of each digit but the first, or none if the stage is best left whole."""
    if _recurrence(stage) is None:
        return ()
    length, is_along_rows = most(stage.inner[0].extent), _is_along_rows(stage)
    if not is_along_rows and most_points(stage.of_kind(SPATIAL)) >= _ENOUGH_COLUMNS:
        return ()
    run = _RUN if length <= _IN_A_BLOCK or length % (2 * _RUN) == _RUN else 2 * _RUN
    bases = [run] if is_along_rows and length > 4 * _RUN else []
    while length > _MOST_SERIAL * prod(bases):
        bases.insert(0, _BASE)
    return tuple(bases)


def in_digits(stage: Stage, bases: Sequence[int], numbers: Iterator[int]) -> list[Stage]:
    """The last stage has the stores, whose indices are no longer its axes."""
    recurrence, (old,), others = _recurrence(stage), stage.inner, stage.of_kind(SPATIAL)
    assert recurrence is not None
    (op, term), extents = recurrence, [ceil_div(old.extent, prod(bases)), *bases]
    is_along_rows, last = _is_along_rows(stage), len(bases)

    def digit(level: int, kind: str) -> Value:
        return axis(kind, len(stage.axes) + level, extents[level])

    def place(count: int, kind: str = SPATIAL) -> list[Value]:
        """Give the indices of a total that has so many digits. Its last is of this `kind`."""
        own = [digit(n, kind if n == count - 1 else SPATIAL) for n in range(count)]
        return [*others, *own] if is_along_rows else [*own, *others]

    def index(kind: str) -> tuple[Value, Value]:
        """Give the old index, held inside its axis, and whether it was. A whole run stays whole."""
        run = linear((digit(n, SPATIAL), prod(extents[n + 1 : last])) for n in range(last))
        if (runs := exact_quotient(old.extent, bases[-1])) is not None:
            held = linear([(apply("minimum", run, runs - 1), bases[-1]), (digit(last, kind), 1)])
            return held, apply("less", run, runs)
        free = linear([(run, bases[-1]), (digit(last, kind), 1)])
        return apply("minimum", free, old.extent - 1), apply("less", free, old.extent)

    stages, totals = [], {level: next(numbers) for level in range(last)}
    for level in range(last, 0, -1):
        if level == last:
            (own,) = substituted([term], {old: index(REDUCED)[0]})
        else:
            own = load(totals[level], term.dtype, place(level + 1, REDUCED))
        total = store(totals[level - 1], reduction(_TOTALS[op], own)[0], place(level))
        stages.append(Stage((*place(level), digit(level, REDUCED)), (total,)))

    start, so_far = stage.reductions[0].args[0], carried(0, term.dtype)
    for level in range(last):
        step = apply(op, so_far, load(totals[level], term.dtype, place(level + 1, SCANNED)))
        axes, buffer = (*place(level), digit(level, SCANNED)), next(numbers)
        stages.append(Stage(axes, (store(buffer, fold([start] * 2, [step, so_far])[1], axes),)))
        start = load(buffer, term.dtype, [*place(level), digit(level, SPATIAL)])

    def change(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op == "fold":
            half = len(args) // 2
            return fold([start] * half, args[half:])[int(value.detail)]
        if value.op == "store":
            exists = apply("and", args[0], index(SCANNED)[1])
            return store(value.detail, args[1], args[2:], exists)
        return index(SCANNED)[0] if value is old else None

    return [*stages, Stage((*place(last), digit(last, SCANNED)), rewritten(stage.stores, change))]
