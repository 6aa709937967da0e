"""How products in int16 round their operands.

A row and a column are each scaled by their Euclidean length. By Cauchy and Schwarz, no sum of their
products can then leave int32. Each channel of the row is first multiplied by the loudness of its
weights, and those are divided by it. So a channel gets its share of the bits by what it adds to the
results, and a sum of n terms has a relative error of about 1e-5 × √n.
"""

from __future__ import annotations

import numpy as np

from fusetune.core.arrays import Array

ROW_LENGTH, _COLUMN_LENGTH, _LARGEST = 32_700, 65_400, 32_767
LONGEST_SUM = 1 << 14
"""With so many terms, rounding still leaves the product of the two lengths below 2³¹."""
FAINT = 1e-36
"""It is added to a sum of squares, which may have underflowed."""
_LEAST_GAIN = 1e-12
"""Above zero, so that an infinity stays one in a channel that the weights ignore."""


def gains_of(taps: Array) -> Array:
    """Return each channel's squared loudness, for weights as [group, tap, channel, column]."""
    gains = np.nan_to_num(np.einsum("gtcf,gtcf->gc", taps, taps, dtype=float)).ravel()
    return np.asarray(np.maximum(gains / (gains.max() or 1), _LEAST_GAIN), np.float32)


def column_scales(weights: Array) -> Array:
    """Return them as [..., 1, column], for weights of [..., term, column]."""
    lengths = np.sqrt(np.einsum("...tc,...tc->...c", weights, weights, dtype=float))
    scales = np.maximum(lengths / _COLUMN_LENGTH, np.abs(weights).max(-2) / _LARGEST)
    return np.asarray(np.maximum(scales, np.finfo(np.float32).tiny)[..., None, :], np.float32)


def largest_term(terms: int) -> int:
    """Return how large each of a column's integers may be, if nothing else is known of them."""
    return int(min(_COLUMN_LENGTH / np.sqrt(terms), ROW_LENGTH))


def as_shorts(weights: Array, scales: Array) -> Array:
    """A weight that is not finite has made its scale so too."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.rint(weights / scales), np.int16)


def row_error(terms: int) -> float:
    """Return the usual relative error of a sum of so many terms."""
    return float(np.hypot(1 / ROW_LENGTH, 1 / _COLUMN_LENGTH) * np.sqrt(terms / 12))
