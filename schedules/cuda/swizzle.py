"""The layout in shared memory that wgmma and the bulk copies share."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.device_functions import shared_address, value
from fusetune.schedules.cuda.staging import SharedTile
from fusetune.schedules.cuda.threads import Place
from fusetune.tir.statements import Index, let

ELEMENT_BYTES = 2
LINE, CHUNK = 64, 8
"""In elements. Chunk c of line n lies at c ^ (n % 8), so a column of chunks meets all banks."""
ALIGNMENT_BYTES = 1024
"""Eight lines. The hardware swizzles by the bits of the address."""


@dataclass(frozen=True)
class SwizzledTile(SharedTile):
    """Longer lines are cut into panels, which lie one after another: [panel][line][64]."""

    @property
    def size(self) -> int:
        return self.outer * self.depth

    @property
    def panel_size(self) -> int:
        return LINE * (self.outer if self.along_depth else self.depth)

    def corner(self, outer: Index, depth: Index) -> Index:
        """Return where an element would be with no swizzle, which is how wgmma is told of it."""
        line, place = (outer, depth) if self.along_depth else (depth, outer)
        return place // LINE * self.panel_size + line * LINE + place % LINE

    def locate(self, outer: Index, depth: Index) -> Index:
        line, place = (outer, depth) if self.along_depth else (depth, outer)
        swizzled = place % LINE ^ line % 8 * CHUNK
        return place // LINE * self.panel_size + line * LINE + swizzled


def aligned_shared(size: int, dtype: str) -> Place:
    """Allocate a block's shared memory, with `ALIGNMENT_BYTES` to spare, and return its start."""
    memory = threads.shared(size + ALIGNMENT_BYTES // ELEMENT_BYTES, dtype)
    body = [f"return -{shared_address('memory')} % {ALIGNMENT_BYTES} / {ELEMENT_BYTES};"]
    return memory, let(value("int32", "to_alignment", "const void* memory", body, (memory, 0)))
