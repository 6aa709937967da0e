"""What the summary says of a chosen plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusetune.mixing.calibration import MOST_LOSS
from fusetune.mixing.choice import Choice, Goal
from fusetune.mixing.frontier import Pick, seconds_of
from fusetune.mixing.ways import EXACT

_OTHER_TOLERANCES = (0.1, 0.3, 1, 3, 10)
"""Times the user's own."""


@dataclass(frozen=True)
class LayerChoice:
    """`error` is the model's, if only these layers were rounded. `share` is of its time."""

    layers: tuple[str, ...]
    arithmetic: str
    share: float
    error: float


@dataclass(frozen=True)
class Mix:
    """`speedups` has what each of some tolerances would gain over float32. Times are estimates."""

    layers: tuple[LayerChoice, ...]
    speedups: tuple[tuple[float, float], ...]


def mix_of(choice: Choice, tolerance: float) -> Mix:
    frontier, rest = choice.frontier, choice.times[None][EXACT.label]

    def seconds(pick: Pick) -> float:
        return rest + seconds_of(pick) or 1

    layers = tuple(
        LayerChoice(
            tuple(choice.sites[key].name for key in each.keys),
            next(iter(each.plan.values()), EXACT).label,
            each.seconds / seconds(choice.pick),
            frontier.harm(each) ** 0.5,
        )
        for each in choice.pick
        if not choice.sites[each.keys[0]].is_table
    )
    # The pick has shown how far the samples lie from the predictions.
    predicted, picks = frontier.predicted(choice.pick), frontier.picks()
    usable = tolerance / frontier.reach() * (predicted / choice.error if choice.error else 1)

    def speedup(factor: float) -> float:
        fitting = (each for each in picks if frontier.predicted(each) <= factor * usable)
        both = seconds(choice.pick), seconds(choice.pick if factor == 1 else next(fitting))
        return seconds(frontier.exact) / (max(both) if factor < 1 else min(both))

    factors = (each for each in _OTHER_TOLERANCES if each <= max(1 / tolerance, 1))
    return Mix(layers, tuple((float(f"{n * tolerance:.6g}"), speedup(n)) for n in factors))


def notes_on(
    choices: Sequence[Choice], samples: int, tolerance: float, goal: Goal
) -> Iterator[str]:
    """Say which layers have no integers, where those were asked for."""
    if goal.timer:
        return
    names = {key: site.name for each in choices for key, site in each.sites.items()}
    ways = {key: way for each in choices for key, way in each.ways.items()}
    losses = {key: way.loss for each in choices for key, way in each.integers.items()}
    tables = [key for each in choices for key, site in each.sites.items() if site.is_table]
    left = [key for key in dict.fromkeys([*losses, *tables]) if ways[key] is EXACT]
    taken = sum(ways[key] is not EXACT for key in losses)
    ranges = f"ranges from {samples} sample(s)" if samples else "scales that are chosen at run time"
    yield f"{taken} of {len(losses)} layers compute in int8, with {ranges}"
    lossy = [key for key in left if not losses.get(key, 0) <= MOST_LOSS]
    if listed := ", ".join(f"{names[key]} ({losses[key]:.0%})" for key in lossy):
        yield f"these would change by more than {MOST_LOSS:.0%}, and stay in float32: {listed}"
    if listed := ", ".join(names[key] for key in left if key not in lossy):
        yield f"to keep the model's error within {tolerance:g}, these stay in float32: {listed}"
