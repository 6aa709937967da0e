"""What a schedule does to a program's stages: it packs operands, and sweeps reductions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusetune.core.programs.arithmetic import TRUE, cast, linear, load, store, substituted
from fusetune.core.programs.combiners import COMBINERS, reduction
from fusetune.core.programs.stages import Stage, is_affine, points
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, Whole, axis
from fusetune.core.size import most
from fusetune.schedules.programs.totals import totals_of, widened


def packable(stage: Stage, along: Value, inputs: int) -> list[Value]:
    """Return the loads of inputs that vary `along` an axis, and that its busiest loop repeats."""
    return [
        each
        for each in stage.loads
        if each not in stage.after and (each in stage.repeated or not stage.inner)
        if each.detail < inputs and each.condition is TRUE and is_affine(each.indices[0])
        if along in each.axes and len(each.axes) < len(stage.axes)
    ]


def packed(stage: Stage, loads: list[Value], numbers: Iterator[int]) -> list[Stage]:
    """Return a stage to copy each of the `loads` to a temporary, then one that reads those."""
    copies, replaced = [], {}
    for each in loads:
        own = {a: axis(SPATIAL, *a.detail) for a in stage.axes if a in each.axes}
        (source,), buffer = substituted([each], own), next(numbers)
        copies.append(Stage((*own.values(),), (store(buffer, source, [*own.values()]),)))
        replaced[each] = load(buffer, each.dtype, [*own])
    return [*copies, stage.over(stage.axes, replaced)]


@dataclass(frozen=True)
class Sweep:
    """A reduction whose terms come in tiles. Temporaries hold its totals in between.

    Where threads share the tiles, each part's totals go to the `shared` buffers, which have room
    for one part after another. A later launch then has the `join`.
    """

    first: Stage
    each: Stage
    last: Stage
    join: Stage | None
    shared: dict[int, str]


def swept(stage: Stage, parts: Whole, numbers: Iterator[int]) -> Sweep:
    kept, part = stage.kept, axis(REDUCED, len(stage.axes), parts)
    place = linear((each, points(kept[n + 1 :])) for n, each in enumerate(kept))
    places = linear([(place, 1), (part, points(kept))])
    starts, steps, ends, shared = list[Value](), list[Value](), list[Value](), dict[int, str]()
    results: dict[Value, Value] = {}
    for total in totals_of(stage):
        combiner, terms = COMBINERS[total.op], total.results[0].args
        news = widened(total.op, reduction(total.op, *terms))
        olds = finals = [load(next(numbers), each.dtype, kept) for each in news]
        for values, stores in (
            (combiner.start(olds), starts),
            (combiner.extend(olds, news), steps),
        ):
            stores += [store(old.detail, x, kept) for old, x in zip(olds, values, strict=True)]
        if most(parts) > 1:
            own = {next(numbers): each for each in olds}
            ends += [store(buffer, each, [place]) for buffer, each in own.items()]
            shared |= {buffer: each.dtype for buffer, each in own.items()}
            finals = reduction(total.op, *(load(n, x.dtype, [places]) for n, x in own.items()))
        results |= {each: cast(finals[each.detail], each.dtype) for each in total.results}
    first, each = Stage((*kept,), (*starts,)), Stage(stage.axes, (*steps,))
    if most(parts) == 1:
        return Sweep(first, each, stage.over(kept, results), None, {})
    return Sweep(first, each, Stage((*kept,), (*ends,)), stage.over([*kept, part], results), shared)
