"""Tensors that outlive a call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import numpy as np

from fusetune.core.arrays import Array, stored_dtype
from fusetune.core.signature import TensorSpec
from fusetune.core.size import most

_ALIGNMENT = 256
POSITION, SOURCE_LENGTH, CACHES = "position", "source_length", ("keys_", "values_")
"""In a decoder's state: the counts of its tokens and of its source's keys, and how the names of its
caches begin."""
OF_SOURCE = "_of_source"
"""How the name of a cache ends, if an encoder fills it."""


@dataclass(frozen=True, eq=False)
class State:
    """Without `initial` values it is a cache, of which kernels read only what they have written.

    If it `is_updated`, the model gives it new values as a result. Those may fill a cache's start.
    """

    spec: TensorSpec
    initial: Array | None = None
    is_updated: bool = False


def lay_out_state(specs: Iterable[TensorSpec]) -> list[range]:
    """Return the bytes that each has in an instance's state. Stored modules rely on this layout."""
    places, start = [], 0
    for spec in specs:
        nbytes = prod(spec.shape) * np.dtype(stored_dtype(spec.dtype)).itemsize
        places.append(range(start, start + nbytes))
        start += nbytes + -nbytes % _ALIGNMENT
    return places


def runs_of(places: Iterable[range]) -> list[range]:
    """Join the places of neighbouring tensors."""
    runs: list[range] = []
    for each in places:
        is_next = runs and each.start - runs[-1].stop < _ALIGNMENT
        runs.append(range(runs.pop().start, each.stop) if is_next else each)
    return runs


def is_small_share(written: int, elements: int) -> bool:
    """Tell whether a write gains much from leaving a tensor's other elements where they are."""
    return 0 < 4 * most(written) <= most(elements)
