"""Takes a sum of products one factor at a time, where that has far fewer terms.

    C[i, j] = sum over k, l of X[i, k, l] B[k, j] D[l, j]

becomes T[i, j, k] = sum over l of X[i, k, l] D[l, j], and then C[i, j] = sum over k of T B[k, j].
Only factors move. No product of sums is ever multiplied out, since its digits could cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from fusetune.core.programs.arithmetic import apply, linear, load, store
from fusetune.core.programs.axes import tidied
from fusetune.core.programs.combiners import reduction
from fusetune.core.programs.stages import Stage, most_points, points
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, axis

_LEAST_GAIN = 1.4
_SHORTEST_SUM = 8


def product_of(factors: Sequence[Value]) -> Value:
    return reduce(partial(apply, "multiply"), factors)


def factors_of(value: Value, inverting: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """A divisor for which `inverting` holds becomes a factor too."""
    if value.op == "divide" and inverting(value.args[1]):
        return [*factors_of(value.args[0], inverting), apply("divide", 1, value.args[1])]
    if value.op != "multiply":
        return [value]
    return [factor for each in value.args for factor in factors_of(each, inverting)]


def stored_flat(
    value: Value, kept: Sequence[Value], inner: Sequence[Value], buffer: int
) -> tuple[Stage, Value]:
    """Return a stage that stores a part of another one's DAG, and the load that stands for it."""
    place = linear((each, points(kept[n + 1 :])) for n, each in enumerate(kept))
    spatial = {each: axis(SPATIAL, *each.detail) for each in kept if each.op == REDUCED}
    stage = Stage((), (store(buffer, value, [place]),))
    stage = stage.over([*(spatial.get(each, each) for each in kept), *inner], spatial)
    return tidied(stage), load(buffer, value.dtype, [place])


def _work(axes: Sequence[Value], factors: Sequence[Value]) -> int:
    return most_points(axes) * max(len(factors) - 1, 1)


def factored(stage: Stage, numbers: Iterator[int]) -> list[Stage]:
    """The new stages' temporaries take their `numbers` from here."""
    if [each.op for each in stage.reductions] != ["sum"] or len(stage.inner) < 2:
        return [stage]
    factors, options = factors_of(stage.reductions[0].args[0]), {}
    for first in stage.inner:
        inner = [each for each in factors if first in each.axes]
        outer = [each for each in factors if first not in each.axes]
        summed = [a for a in stage.inner if not any(a in each.axes for each in outer)]
        used = [a for a in stage.axes if a in summed or any(a in each.axes for each in inner)]
        rest = [a for a in stage.axes if a not in summed]
        if inner and len(summed) < len(stage.inner) and most_points(summed) >= _SHORTEST_SUM:
            options[_work(used, inner) + 2 * _work(rest, outer)] = inner, outer, used, summed
    if not options or _LEAST_GAIN * min(options) > _work(stage.axes, factors):
        return [stage]
    inner, outer, used, summed = options[min(options)]
    kept = [each for each in used if each not in summed]
    early, part = stored_flat(reduction("sum", product_of(inner))[0], kept, summed, next(numbers))
    (whole,) = reduction("sum", product_of([part, *outer]))
    late = stage.over([a for a in stage.axes if a not in summed], {stage.reductions[0]: whole})
    return [*factored(early, numbers), *factored(tidied(late), numbers)]
