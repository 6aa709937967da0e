"""What one instruction of a warp asks of memory, found by computing its 32 addresses."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fusetune.core.programs.bounds import bounds
from fusetune.core.programs.tiles import itemsize
from fusetune.core.programs.values import AXIS_KINDS, Value, in_order
from fusetune.core.scalars import PRIMITIVES
from fusetune.core.size import most
from fusetune.schedules.cuda.occupancy import SECTOR_BYTES
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.cuda.threads import WARP

_BANKS, _WORD = 32, 4
LINE_BYTES = _BANKS * _WORD

Lanes = tuple[tuple[Value, tuple[int, ...]], ...]
"""Where each lane is, along each axis on which they differ."""


class Request(NamedTuple):
    """The cycles for which it holds L1 or shared memory, and the sectors that it touches."""

    passes: int
    sectors: int


def first_warp(step: Step) -> Lanes:
    teams, places = step.teams, []
    for axes, is_team in ((step.spatial, True), (step.stage.inner, False)):
        count = teams.count if teams.interleaved else teams.size
        grid = tuple(map(most, step.grid(axes)))
        for axis, cells in zip(
            axes, _cells(grid, count, is_team == teams.interleaved), strict=True
        ):
            if any(cells):
                places.append((axis, tuple(each * step.strips[axis].run for each in cells)))
    return tuple(places)


@lru_cache(4096)
def _cells(grid: tuple[int, ...], count: int, is_faster: bool) -> list[list[int]]:
    numbers = np.arange(WARP) % count if is_faster else np.arange(WARP) // count
    return [x.tolist() for x in np.unravel_index(np.minimum(numbers, prod(grid) - 1), grid or [1])][
        : len(grid)
    ]


@lru_cache(1 << 14)
def is_gathered(index: Value) -> bool:
    return any(each.op == "load" or each.is_float for each in in_order([index]))


def _sampled(index: Value, places: Mapping[Value, Any]) -> Any:
    """What is read from memory could be anything, but is the same for lanes that read the same."""
    if index.op in AXIS_KINDS:
        return places.get(index, np.int64(0))
    if index.op in ("number", "linear"):
        terms, constant = index.linear
        return sum(
            (_sampled(x, places) * most(n) for x, n in terms.items()), np.int64(most(constant))
        )
    if index.op in PRIMITIVES and not is_gathered(index):
        with np.errstate(all="ignore"):
            return PRIMITIVES[index.op].numpy(*(_sampled(each, places) for each in index.args))
    if index.op in ("select", "cast") and not is_gathered(index):
        args = [_sampled(each, places) for each in index.args]
        return np.where(*args) if index.op == "select" else args[0]
    seed = sum(places.get(each, 0) * (1 + each.digests[1] % 1009) for each in index.axes)
    return np.int64(seed) * 2654435761 % min(most(bounds(index)[1]) + 1 or 1, 1 << 30)


@lru_cache(1 << 14)
def request(access: Value, address: Value, width: int, lanes: Lanes, is_shared: bool) -> Request:
    places = {axis: np.array(own) for axis, own in lanes}
    size = itemsize(access) * width
    starts = np.unique(_sampled(address, places) * itemsize(access))
    if not is_shared:
        return Request(
            len({*(starts // LINE_BYTES).tolist()}), len({*(starts // SECTOR_BYTES).tolist()})
        )
    words = np.unique(starts[:, None] // _WORD + np.arange(max(size // _WORD, 1)))
    return Request(int(np.bincount(words % _BANKS).max()), 0)
