"""Makes a range of one length in a test of an operator, for the sweeps' `--range`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetune.core.arrays import Array

ENDS = ("first", "last")
_FURTHER = 19
"""So many sizes could not each be a region of their own."""


@dataclass(frozen=True)
class Stretched:
    """Every axis of the `inputs` that has the `length` follows the range `n`."""

    inputs: Mapping[str, Array]
    length: int

    @property
    def dim(self) -> str:
        return f"n={self.length}..{self.length + _FURTHER}"

    def shape(self, name: str) -> list[int | str]:
        return ["n" if n == self.length else n for n in self.inputs[name].shape]

    def at(self, further: int) -> dict[str, Array]:
        """Repeat their values until those axes are that much longer. Floats are then made unequal,
        since ties and singular matrices have no one result.
        """
        inputs, rng = dict(self.inputs), np.random.default_rng(0)
        for name, x in self.inputs.items():
            for axis in (axis for axis, n in enumerate(x.shape) if n == self.length):
                inputs[name] = inputs[name].take(range(self.length + further), axis, mode="wrap")
            if x.dtype.kind == "f" and inputs[name].size > x.size:
                inputs[name] = (inputs[name] * rng.uniform(0.5, 1, inputs[name].shape)).astype(
                    x.dtype
                )
        return inputs


def stretched(
    inputs: Mapping[str, Array], end: str, source: Callable[[Stretched, int], Any]
) -> Stretched | None:
    """Take the first or the last length at which the `source` runs with any more elements."""

    def is_taken(each: Stretched) -> bool:
        try:
            for further in range(_FURTHER + 1):
                source(each, further)
        except Exception:
            return False
        return True

    if not all(x.size for x in inputs.values()):
        return None
    lengths = (n for x in inputs.values() for n in (x.shape if end == "first" else x.shape[::-1]))
    return next(filter(is_taken, (Stretched(inputs, n) for n in dict.fromkeys(lengths))), None)
