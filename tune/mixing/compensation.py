"""Rounds a layer's weights to int8 so that their errors cancel on real inputs.

The weights of a column are rounded in turn, and each first takes up as much of the earlier errors
as its input has in common with theirs. That is GPTQ's idea. It matters most for images: pooling
averages the activations' errors away, but not those of the weights, which are the same everywhere.
"""

from __future__ import annotations

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.quantization import INT8_PEAK, Quantized
from fusetune.fusion.ir.layers import Layer

_MOST_TERMS = 256
"""Errors are passed on only within runs of so many, so memory grows only with the depth."""
_ROWS = 512
"""Taken from each sample."""
_DAMPING = 0.05
"""Of the mean square. It keeps a few samples from being fitted too closely."""


class Moments:
    """The products of each two inputs of a run, summed, as [group, run, term, term]."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._rng = layer, np.random.default_rng(0)
        self._runs, self._sums = -(-layer.depth // _MOST_TERMS), np.zeros((), np.float32)

    def _in_runs(self, matrices: Array) -> Array:
        """Turn [group, term, column] into [group, run, term, column]."""
        groups, depth, columns = matrices.shape
        padding = [(0, 0), (0, -depth % self._runs), (0, 0)]
        return np.pad(matrices, padding).reshape(groups, self._runs, -1, columns)

    def note(self, x: Array) -> None:
        layer = self._layer
        terms = self._in_runs(layer.family.some_terms(x, layer.weights.shape, self._rng, _ROWS))
        self._sums = self._sums + terms @ terms.swapaxes(2, 3)

    def rounded(self, plain: Quantized, factors: Array | None) -> Quantized:
        """Return other integers for the `plain` scales. The input is multiplied by `factors`."""
        layer, own = self._layer, 1 if factors is None else self._layer.along_terms(factors)
        scales = np.where(plain.scales, plain.scales, 1).reshape(layer.groups, 1, -1)
        with np.errstate(all="ignore"):
            steps, gains = layer.matrices / own / scales, np.ones((layer.groups, layer.depth, 1))
            gains = self._in_runs(gains * own)
            sums = self._sums * gains * gains.swapaxes(2, 3)
        if not (sums.any() and np.isfinite(sums).all() and np.isfinite(steps).all()):
            return plain
        mean = np.diagonal(sums, axis1=2, axis2=3).mean(-1)[..., None, None]
        damped = sums / np.where(mean, mean, 1) + _DAMPING * np.eye(sums.shape[-1])
        integers = _in_turn(self._in_runs(steps), damped).reshape(layer.groups, -1, steps.shape[2])
        return Quantized(layer.as_weights(integers[:, : layer.depth]).astype(np.int8), plain.scales)


def _in_turn(steps: Array, moments: Array) -> Array:
    """With moments = U Uᵀ for an upper triangle U, the error costs ‖Uᵀ errors‖²."""
    upper = np.linalg.cholesky(moments[..., ::-1, ::-1])[..., ::-1, ::-1]
    shares = (upper / np.diagonal(upper, axis1=2, axis2=3)[..., None, :]).swapaxes(2, 3)
    shares, errors = np.ascontiguousarray(shares, np.float32), np.zeros_like(steps)
    for term in range(steps.shape[2]):
        own = steps[:, :, term : term + 1]
        wanted = own + shares[:, :, term : term + 1, :term] @ errors[:, :, :term]
        errors[:, :, term : term + 1] = own - np.rint(wanted).clip(-INT8_PEAK, INT8_PEAK)
    return np.asarray(np.rint(steps - errors))
