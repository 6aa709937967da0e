"""An instance's state on the CPU, where Python can read and write it in place."""

from __future__ import annotations

import ctypes

import numpy as np

from fusetune.core.arrays import Array, stored_dtype
from fusetune.core.state import CACHES, OF_SOURCE, POSITION, SOURCE_LENGTH, lay_out_state, runs_of
from fusetune.formats.manifest import Manifest

_PAGE_BYTES = 4096


class CpuState:
    """The pages at `address`, which a session owns."""

    def __init__(self, address: int, manifest: Manifest) -> None:
        places = lay_out_state(manifest.state)
        pages = -(-places[-1].stop // _PAGE_BYTES)
        memory = memoryview((ctypes.c_char * (pages * _PAGE_BYTES)).from_address(address)).cast("B")
        self._pages = np.frombuffer(memory, np.uint64).reshape(pages, -1)
        # A decoder reads its caches only up to its position, so that is all that has to go back.
        caches = CACHES if manifest.decoder else ()
        pairs = zip(manifest.state, places, strict=True)
        rest = [(spec.name, place) for spec, place in pairs if not spec.name.startswith(caches)]
        self._tensors: dict[str, Array] = {
            spec.name: np.ndarray(spec.shape, stored_dtype(spec.dtype), memory, place.start)
            for spec, place in zip(manifest.state, places, strict=True)
            if manifest.decoder
        }
        """A decoder's, of which a copy takes only what is filled."""
        self._live = memory[rest[0][1].start : rest[-1][1].stop]
        runs = runs_of(place for name, place in rest if name not in manifest.journaled)
        self._marks = [(memory[x.start : x.stop], memoryview(bytearray(len(x)))) for x in runs]

    def mark(self) -> None:
        for live, marked in self._marks:
            marked[:] = live

    def undo(self) -> None:
        for live, marked in self._marks:
            live[:] = marked

    def set(self, offset: int, number: int) -> None:
        self._pages.reshape(-1)[offset // self._pages.itemsize] = number

    def fill(self, new: CpuState) -> None:
        """Copy it into one that was never used. Pages that are still empty take no memory."""
        if not self._tensors:
            np.copyto(new._pages, self._pages, where=self._pages.any(1, keepdims=True))
        new._live[:] = self._live
        for name in (each for each in self._tensors if each.startswith(CACHES)):
            new._filled(name)[...] = self._filled(name)

    def _filled(self, name: str) -> Array:
        """Return the part of a decoder's cache that is in use."""
        cache = self._tensors[name]
        if not name.endswith(OF_SOURCE):
            return cache[:, : self._tensors[POSITION]]
        return cache.reshape(-1, cache.shape[2])[: len(cache) * self._tensors[SOURCE_LENGTH]]
