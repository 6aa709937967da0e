"""Turns a scatter with few columns into stages that give each update a thread.

Updates that combine with the table become atomic, and so come in any order. Of updates that replace
one place, the last must still win:

    winner[place] = -1
    winner[place] = the greatest step that has this place, atomically
    if winner[place] is this step: table[place] = update
"""

from __future__ import annotations

from collections.abc import Iterator

from fusetune.core.programs.arithmetic import apply, cast, load, number, store
from fusetune.core.programs.stages import Stage, most_points
from fusetune.core.programs.values import SPATIAL, Value, axis, in_order
from fusetune.schedules.cuda.programs.atomics import ATOMIC_OPERATORS, ATOMIC_TYPES

ATOMIC = "atomic"
"""The op of a stored value that is to be combined with what is there. Its detail says how."""

_FEW_UPDATES, _ENOUGH_COLUMNS = 32, 1 << 17


def is_atomic(access: Value) -> bool:
    return access.op == "store" and access.args[1].op == ATOMIC


def _reads(value: Value, buffer: int) -> bool:
    return any(each.op == "load" and each.detail == buffer for each in in_order([value]))


def _as_atomic(own: Value) -> Value | None:
    """Return what a store combines with the table's own value, as an atomic one."""
    value, old = own.args[1], load(own.detail, own.dtype, own.indices)
    rest = [each for each in value.args if each is not old]
    if value.op not in ATOMIC_OPERATORS or value.dtype not in ATOMIC_TYPES or len(rest) != 1:
        return None
    return None if _reads(rest[0], own.detail) else Value.of(ATOMIC, own.dtype, rest, value.op)


def is_worth_spreading(stage: Stage) -> bool:
    if not stage.scatters or len(stage.stores) > 1 or len(stage.inner) > 1:
        return False
    (own,), columns = stage.stores, most_points(stage.of_kind(SPATIAL))
    is_possible = _as_atomic(own) is not None or not _reads(own, own.detail)
    return is_possible and most_points(stage.inner) > _FEW_UPDATES and columns < _ENOUGH_COLUMNS


def spread(stage: Stage, numbers: Iterator[int]) -> list[Stage]:
    """Each of the stages must end before the next one starts."""
    step = axis(SPATIAL, *stage.inner[0].detail)
    stage = stage.over([step, *stage.of_kind(SPATIAL)], {stage.inner[0]: step})
    (own,) = stage.stores
    if atomic := _as_atomic(own):
        return [Stage(stage.axes, (store(own.detail, atomic, own.indices, own.condition),))]
    winners, mark = next(numbers), cast(step, "int32")
    wins = apply("equal", load(winners, "int32", own.indices, own.condition), mark)
    stores = (
        store(winners, number(-1, "int32"), own.indices, own.condition),
        store(winners, Value.of(ATOMIC, "int32", [mark], "maximum"), own.indices, own.condition),
        store(own.detail, own.args[1], own.indices, apply("and", own.condition, wins)),
    )
    return [Stage(stage.axes, (each,)) for each in stores]
