"""A stage's reductions and scans as what is carried from one step of its loops to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from fusetune.core.programs.arithmetic import cast
from fusetune.core.programs.combiners import COMBINERS, carried
from fusetune.core.programs.stages import Stage
from fusetune.core.programs.values import Value


@dataclass(frozen=True)
class Total:
    """The `olds` begin as the `starts`, and each step makes the `steps` of them.

    `results` are the stage's values that stand for its parts.
    """

    op: str
    results: tuple[Value, ...]
    olds: Sequence[Value]
    starts: Sequence[Value]
    steps: Sequence[Value]


def widened(op: str, terms: Sequence[Value]) -> Sequence[Value]:
    """Return terms in a type in which no number of them adds up to much rounding."""
    return [cast(terms[0], "float64")] if op == "sum" and terms[0].is_float else terms


@lru_cache(1024)
def totals_of(stage: Stage, *, widely: bool = False) -> list[Total]:
    groups: dict[tuple[str, tuple[Value, ...]], list[Value]] = {}
    for each in stage.reductions:
        groups.setdefault((each.op, each.args), []).append(each)
    totals = []
    for number, ((op, args), results) in enumerate(groups.items()):
        starts: Sequence[Value]
        steps: Sequence[Value]
        if op == "fold":
            starts, steps = args[: len(args) // 2], args[len(args) // 2 :]
            olds = [carried(part, each.dtype) for part, each in enumerate(starts)]
        else:
            terms = widened(op, args) if widely else args
            olds = [carried((number, part), each.dtype) for part, each in enumerate(terms)]
            starts, steps = COMBINERS[op].start(terms), COMBINERS[op].extend(olds, terms)
        totals.append(Total(op, tuple(results), olds, starts, steps))
    return totals
