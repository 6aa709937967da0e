"""Names for MODEL, as in `scripts/families.py:epilogues`."""

from models.families import (
    axis_operators,
    axis_simplification,
    batch_regions,
    elementwise_regions,
    epilogues,
    horizontal,
    recognition,
    slice_scatter,
    strided_reads,
    strided_writes,
)

__all__ = [
    "axis_operators",
    "axis_simplification",
    "batch_regions",
    "elementwise_regions",
    "epilogues",
    "horizontal",
    "recognition",
    "slice_scatter",
    "strided_reads",
    "strided_writes",
]
