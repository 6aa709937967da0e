"""A program's schedules on a GPU, as knobs. A number at the end of a name is a stage's.

| knob | meaning |
| --- | --- |
| `cut` | Whether a launch ends after the stage |
| `threads`, `share`, `padding`, a `tile` for each axis | The `Grid` of a launch that it leads |
| The fields of a `Shape` | How threads divide the stage's box |
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from math import inf

from fusetune.core.device import Gpu
from fusetune.core.size import most
from fusetune.schedules.cuda.occupancy import LAUNCH_SECONDS
from fusetune.schedules.cuda.programs.costs import Tally
from fusetune.schedules.cuda.programs.cuts import Cuttable
from fusetune.schedules.cuda.programs.descent import (
    PADDINGS,
    SHARES,
    THREADS,
    Descent,
    Setting,
    shape_choices,
    tile_sizes,
)
from fusetune.schedules.cuda.programs.plan import Grid
from fusetune.schedules.cuda.programs.shapes import Shape
from fusetune.schedules.template import Knobs, OpenSpace

Part = tuple[int, int]
"""The first stage of a launch, and the one after its last."""

_NEAR_ENOUGH = 1.25
"""No cut is tried where one launch takes at most this many times what its bytes need."""


class Schedules:
    """No schedule can take less than `floor` seconds, without its launches."""

    def __init__(self, program: Cuttable, gpu: Gpu, floor: float) -> None:
        self._program, self._stages, self._floor = program, program.stages, floor
        self._descent = cache(lambda part: Descent(program.piece(*part), program.stages, gpu))
        self._best = cache(lambda part: self._descent(part).best())

    @cached_property
    def _choices(self) -> dict[str, Sequence[int]]:
        choices: dict[str, Sequence[int]] = {}
        for n, stage in enumerate(self._stages):
            if n + 1 < len(self._stages) and n not in self._program.forced:
                choices[f"cut{n}"] = [0, 1]
            choices |= {f"threads{n}": THREADS, f"share{n}": SHARES, f"padding{n}": PADDINGS}
            choices |= {
                f"tile{n}_{k}": tile_sizes(most(a.extent)) for k, a in enumerate(stage.axes)
            }
            choices |= {f"{name}{n}": values for name, values in shape_choices(stage).items()}
        return choices

    def _parts(self, knobs: Knobs) -> list[Part]:
        ends = (n + 1 for n in range(len(self._stages)) if knobs.get(f"cut{n}", 1))
        return list(pairwise([0, *ends]))

    def _lead(self, part: Part) -> int:
        piece = self._program.piece(*part)
        return piece.numbers[piece.tiler.lead]

    def _setting(self, part: Part, knobs: Knobs) -> Setting:
        lead, axes = self._lead(part), self._program.piece(*part).tiler.lead.axes
        tiles = tuple(knobs[f"tile{lead}_{k}"] for k in range(len(axes)))
        grid = Grid(knobs[f"threads{lead}"], tiles, knobs[f"share{lead}"], knobs[f"padding{lead}"])

        def shape(n: int) -> Shape:
            return Shape(**{name: knobs[f"{name}{n}"] for name in shape_choices(self._stages[n])})

        return Setting(grid, tuple((n, shape(n)) for n in range(*part)))

    def _knobs(self, settings: dict[Part, Setting]) -> Knobs:
        """A knob that has no say has its first value, so that no schedule has two spellings."""
        own: dict[str, int] = {}
        for part, (grid, shapes) in settings.items():
            lead = self._lead(part)
            own |= {f"cut{part[1] - 1}": 1}
            own |= {
                f"{name}{lead}": getattr(grid, name) for name in ("threads", "share", "padding")
            }
            own |= {f"tile{lead}_{k}": size for k, size in enumerate(grid.tiles)}
            own |= {f"{name}{n}": x for n, shape in shapes for name, x in shape._asdict().items()}
        return {name: own.get(name, values[0]) for name, values in self._choices.items()}

    def _settings(self, knobs: Knobs) -> dict[Part, Setting]:
        return {part: self._setting(part, knobs) for part in self._parts(knobs)}

    def tallies(self, knobs: Knobs) -> list[Tally]:
        """Return one for each launch, with its plan."""
        own = self._settings(knobs).items()
        return [each for part, setting in own for each in self._descent(part).tallies(setting)]

    def is_valid(self, knobs: Knobs) -> bool:
        return all(self._descent(p).seconds(own) < inf for p, own in self._settings(knobs).items())

    def _seconds(self, parts: Sequence[Part]) -> float:
        return sum(min(map(self._descent(p).seconds, self._best(p)), default=inf) for p in parts)

    def _cuts(self) -> list[list[Part]]:
        """Return the fewest launches, and those from joining neighbours while that gains."""
        count, forced = len(self._stages), self._program.forced
        fewest = self._parts({f"cut{n}": n in forced for n in range(count - 1)})
        if self._seconds(fewest) <= _NEAR_ENOUGH * self._floor + 2 * LAUNCH_SECONDS:
            return [fewest]
        joined: list[Part] = []
        for n in range(count):
            both = [(joined[-1][0], n + 1)] if joined and n - 1 not in forced else []
            if both and self._seconds(both) <= self._seconds([joined[-1], (n, n + 1)]):
                joined[-1:] = both
            else:
                joined.append((n, n + 1))
        return [each for each in (fewest, joined) if self._seconds(each) < inf]

    @cached_property
    def _pool(self) -> list[Knobs]:
        found = []
        for parts in sorted(self._cuts(), key=self._seconds):
            best = {part: self._best(part)[0] for part in parts}
            found += [best, *(best | {part: each} for part in parts for each in self._best(part))]
        # Over ranges, whatever a block holds in shared memory may outgrow it. These hold nothing.
        alone = self._parts({})
        found += [{part: self._descent(part).plainest() for part in alone}]
        distinct = {tuple(knobs.values()): knobs for knobs in map(self._knobs, found)}
        return list(filter(self.is_valid, distinct.values()))

    def _neighbours(self, knobs: Knobs) -> Iterator[Knobs]:
        settings = self._settings(knobs)
        for part, setting in settings.items():
            descent = self._descent(part)
            valid = (each for each in descent.moves(setting) if descent.seconds(each) < inf)
            yield from (self._knobs(settings | {part: each}) for each in valid)
        for name in (each for each in knobs if each.startswith("cut")):
            parts = self._parts({**knobs, name: not knobs[name]})
            if all(part in settings or self._best(part) for part in parts):
                yield self._knobs(
                    {part: settings.get(part) or self._best(part)[0] for part in parts}
                )

    def space(self) -> OpenSpace:
        return OpenSpace(self._choices, self.is_valid, lambda: self._pool, self._neighbours)
