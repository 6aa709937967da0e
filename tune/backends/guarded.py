"""Buffers that show whether a kernel left an element unwritten, or wrote beside them."""

from __future__ import annotations

from math import prod

import numpy as np

from fusetune.core.arrays import Array, aligned_empty
from fusetune.core.view import Shape, View

GUARD_BYTES = 1024
_POISON = 0xFF
"""In every byte, this is a NaN of any width, -1, and not a valid bool."""


class Guarded:
    """`array` lies between two guards in `raw`. All of it starts out poisoned."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        size = prod(shape) * np.dtype(dtype).itemsize
        self.raw: Array = aligned_empty([size + 2 * GUARD_BYTES], np.uint8)
        self.raw.fill(_POISON)
        self.array: Array = self.raw[GUARD_BYTES:-GUARD_BYTES].view(dtype).reshape(shape)

    def was_overrun(self) -> bool:
        guards = self.raw[:GUARD_BYTES], self.raw[-GUARD_BYTES:]
        return any((guard != _POISON).any() for guard in guards)

    def has_strays(self, view: View) -> bool:
        """Tell whether any element that `view` does not show was written."""
        if prod(view.shape) == self.array.size:
            return False
        is_written = (self.array.reshape(-1, 1).view(np.uint8) != _POISON).any(axis=1)
        return bool(is_written.sum() > view.gather(is_written).sum())
