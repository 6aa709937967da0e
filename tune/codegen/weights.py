"""The packed weights of a module. Equal ones are stored once. How, is up to the back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.provenance import Provenance, joined_names
from fusetune.core.view import Shape
from fusetune.formats.manifest import StoredWeights

_GLANCE = 64
"""So many evenly spaced bytes tell nearly all unequal weights apart, with no pass over them."""


class Weights(ABC):
    def __init__(self) -> None:
        self._alike: dict[object, list[int]] = defaultdict(list)
        self._expressions: list[Any] = []
        self._matrices: dict[object, int] = {}
        self.described: list[StoredWeights] = []

    @property
    def count(self) -> int:
        return len(self._expressions)

    def add(self, packed: Array, shape: Shape, sources: tuple[str, ...], kernel: str) -> int:
        """Store what `kernel` reads, unless equal weights are stored, and return their number."""
        return self._described(self._number(np.ravel(packed).reshape(shape)), sources, kernel)

    def add_panels(self, known: Provenance, shape: Shape, kernel: str) -> int:
        """Like `add`, for a deferred matrix. It is packed only the first time."""
        assert known.matrix is not None
        if (key := (known.matrix.key, shape)) not in self._matrices:
            self._matrices[key] = self._number(known.matrix.panels().reshape(shape))
        return self._described(self._matrices[key], known.names, kernel)

    def _described(self, number: int, sources: tuple[str, ...], kernel: str) -> int:
        old = self.described[number]
        names, kernels = joined_names([old.sources, sources]), joined_names([old.kernels, [kernel]])
        self.described[number] = replace(old, sources=names, kernels=kernels)
        return number

    def _number(self, array: Array) -> int:
        data = np.ravel(array).view(np.uint8)
        # An odd step meets each of an element's bytes in turn.
        glance = data[:: (len(data) // _GLANCE) | 1].tobytes()
        alike = self._alike[array.dtype, array.shape, glance]
        for number in alike:
            if np.array_equal(self._stored(number, len(data)), data):
                return number
        alike.append(self.count)
        self._expressions.append(self._store(array))
        self.described.append(StoredWeights((), (), array.shape, array.dtype.name))
        return alike[-1]

    def expression(self, number: int) -> Any:
        """Return what gives these weights inside a Relax function."""
        return self._expressions[number]

    @abstractmethod
    def _store(self, array: Array) -> Any:
        """Keep the next weights, and return their expression."""

    @abstractmethod
    def _stored(self, number: int, size: int) -> Array:
        """Read back the `size` bytes of some weights."""

    def add_functions(self, builder: relax.BlockBuilder) -> None:  # noqa: B027 - most need none
        """Add the Relax functions through which others find the weights."""
