"""Names for MODEL, as in `scripts/ragged.py:layers`."""

from models.ragged import layers

__all__ = ["layers"]
