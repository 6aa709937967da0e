"""Stages as nested tuples, which records can hold. A line names its arguments by their lines.

    [["spatial", "int64", [], [0, 64]], ["number", "bool", [], 1], ["load", "float32", [1, 0], 0], …

A stage's axes come first, and its stores last.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from fusetune.core.programs.stages import Stage, Stages
from fusetune.core.programs.values import AXIS_KINDS, Value, in_order

Code = tuple[tuple[tuple[str, str, tuple[int, ...], Any], ...], ...]


def encode(stages: Stages) -> Code:
    def lines(stage: Stage) -> tuple[Any, ...]:
        arguments = (arg for each in stage.stores for arg in each.args)
        values = [*in_order([*stage.axes, *arguments]), *stage.stores]
        places = {value: place for place, value in enumerate(values)}
        return tuple((v.op, v.dtype, tuple(places[a] for a in v.args), v.detail) for v in values)

    return tuple(map(lines, stages))


@lru_cache(1024)
def decode(code: Code) -> Stages:
    """Nothing is simplified, so an instance of a program over ranges keeps all of its axes."""

    def stage(lines: tuple[Any, ...]) -> Stage:
        values: list[Value] = []
        for op, dtype, args, detail in lines:
            values.append(Value.of(op, dtype, [values[each] for each in args], detail))
        axes = (each for each in values if each.op in AXIS_KINDS)
        return Stage(tuple(axes), tuple(each for each in values if each.op == "store"))

    return tuple(map(stage, code))
