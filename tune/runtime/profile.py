"""Timing each kernel inside a model, with the caches as the kernels before it leave them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.formats.manifest import POSITION_MARK, Kernel
from fusetune.runtime.module import Module
from fusetune.runtime.rehearsal import Rehearsal

_FEWEST_CALLS, _MOST_CALLS = 3, 100


class Events:
    """Tells which of its `kernels` an observer of one call is seeing."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._names, self._count = {each.name for each in kernels}, itertools.count()

    def next(self, name: str) -> tuple[int | None, bool]:
        """Return the kernel's position, if it is one, and whether it has run."""
        own, _, position = name.partition(POSITION_MARK)
        if own not in self._names:
            return None, False
        in_order, is_after = divmod(next(self._count), 2)
        return int(position or in_order), bool(is_after)


class Profiler:
    """The module is slower ever after. A time includes a few microseconds of this hook, and on a
    GPU a wait for the launch.
    """

    def __init__(self, module: Module) -> None:
        self._rehearsal, self._picker = Rehearsal(module), module._picker
        marks = self._marks = list[tuple[str, float]]()
        # A step runs in the module's own session.
        for each in (module, self._rehearsal.instance):
            each._runnable().instrument(lambda name, *_: marks.append((name, time.perf_counter())))

    def kernels(self, inputs: Mapping[str, Any]) -> Sequence[Kernel]:
        """Return those that these inputs run, in order."""
        return self._picker.variant_for(inputs).running_kernels()

    def calls(
        self, inputs: Mapping[str, Any], seconds: float, fewest: int = _FEWEST_CALLS
    ) -> list[Array]:
        """Return those of about so many seconds after a first one. Each is a table of its runs of
        kernels: their positions, starts and ends.
        """
        kernels, calls = self.kernels(inputs), list[Array]()
        deadline = time.perf_counter() + seconds
        while len(calls) <= fewest or (
            time.perf_counter() < deadline and len(calls) <= _MOST_CALLS
        ):
            call = self._rehearsal.first_call(inputs)
            self._marks.clear()
            call()
            events = Events(kernels)
            marks = [(n, t) for name, t in self._marks if (n := events.next(name)[0]) is not None]
            calls.append(np.reshape(marks, (-1, 4))[:, [0, 1, 3]])
        return calls[1:]


def median_seconds(calls: Sequence[Array], kernels: int) -> tuple[Array, Array]:
    """Return what one run of each kernel takes, and how many runs a call has. That may be none."""
    positions = [each[:, 0].astype(int) for each in calls]
    pairs = zip(positions, calls, strict=True)
    totals = [np.bincount(own, each[:, 2] - each[:, 1], kernels) for own, each in pairs]
    runs = np.bincount(positions[0], minlength=kernels)
    return np.median(totals, axis=0) / np.maximum(runs, 1), runs
