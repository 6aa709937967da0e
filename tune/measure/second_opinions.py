"""Tells whether an output that differs from its reference does so only by rounding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusetune.core.arrays import Array, is_float, numpy_dtype
from fusetune.core.precision import NARROW, Precision
from fusetune.frontends.model import Model
from fusetune.measure.compare import Comparison, compare
from fusetune.measure.long_sums import DRIFT

_NUDGE = 1e-5
"""The relative change of the inputs that stands for rounding in another order, if their type can
show one so small."""
_NUDGES = 6
_MOST_NOISE = 100
"""Our worst element over the source's median. A sum in a few lanes has five times the noise of
torch's pairwise one, and the worst of many elements is five times their median."""


@dataclass(frozen=True)
class SecondOpinions:
    """Runs the source again in other ways, each at most once, and only if an output needs it."""

    model: Model
    inputs: Mapping[str, Array]
    expected: Sequence[Array]
    precision: Precision
    is_offset: bool

    def judge(
        self, output: Array, position: int, tolerance: float, first: Comparison
    ) -> tuple[Comparison, str]:
        """Return the last word on an output that failed `first`, and what to say if it passes."""
        source, expected = self.model.reference.name, self.expected[position]
        if self._unrounded:
            result = compare(output, self._unrounded[position], tolerance)
            if not result.problem:
                return result, (
                    "agrees with the model in float32, which the module computes in, but not with "
                    f"{source} in half precision: {first.problem}"
                )
        # A value at a threshold can change even an output's length.
        references = (expected, *(each[position] for each in self._nudged))
        alike = [each for each in references if each.shape == output.shape]
        nearest = compare(output, alike[0], tolerance, alike[1:]) if alike else first
        if nearest.problem and (exact := self._exact_like(output, position)) is not None:
            result = compare(output, exact.astype(output.dtype), tolerance)
            if not result.problem:
                return result, (
                    f"agrees with the model in float64, but not with {source}: {first.problem}"
                )
            if np.abs(output - exact).max() <= self._noise(exact, alike):
                return Comparison(first.error), (
                    f"is only rounding noise, in {source} too: against the model in float64, its "
                    "error is of the same order"
                )
        return nearest, (
            f"is ill-conditioned: it agrees only as closely as {source} does with itself on "
            "inputs changed in their last bits"
        )

    def _noise(self, exact: Array, references: Sequence[Array]) -> float:
        """Return the error that is allowed where the source's own exceeds all the exact values.

        Noise also changes with the inputs' last bits, which an error of another kind does not.
        Medians keep a few wild elements from excusing the others. Zeros may be a ReLU's.
        """
        results = np.array(references, np.float64)
        own = np.abs(results - exact)[results != 0]
        changes = np.abs(results[1:] - results[:1])
        if not own.size or not changes.any():
            return -np.inf
        noise = float(np.minimum(np.median(own), np.median(changes[changes != 0])))
        if not noise > np.abs(exact).max():
            return -np.inf
        dtype = self.precision.exact_type
        rounds_more = dtype in NARROW and not self.model.traced.widened
        coarseness = _last_bit(dtype) / _last_bit("float32") if rounds_more else 1
        return _MOST_NOISE * noise * coarseness

    def _exact_like(self, output: Array, position: int) -> Array | None:
        is_comparable = is_float(output) and output.dtype == self.expected[position].dtype
        exact = self._exact[position] if is_comparable and self._exact else None
        return exact if exact is not None and exact.shape == output.shape else None

    @cached_property
    def _exact(self) -> Sequence[Array] | None:
        """Quantisers could round the other way, and a framework may lack an operator in float64."""
        if self.model.exact and not self.model.steered:
            wide = {n: x.astype(np.float64) if is_float(x) else x for n, x in self.inputs.items()}
            with suppress(Exception):
                return self.model.exact(wide)
        return None

    @cached_property
    def _unrounded(self) -> Sequence[Array] | None:
        model = self.model
        return model.unrounded(self.inputs) if model.unrounded and model.traced.widened else None

    @cached_property
    def _nudged(self) -> list[Sequence[Array]]:
        # Random changes cancel in a long sum.
        return list(map(self.model.reference, nudges(self.inputs, _NUDGE, evenly=self.is_offset)))


def nudges(
    inputs: Mapping[str, Array], size: float, *, evenly: bool = False
) -> Iterator[dict[str, Array]]:
    """Change the floats at random by about that share, a few times, and perhaps `evenly` too."""
    rng = np.random.default_rng(0)

    def nudge(array: Array, is_even: bool) -> Array:
        if not is_float(array):
            return array
        own = max(size, _last_bit(array.dtype.name))
        change = DRIFT if is_even else own * rng.standard_normal(array.shape)
        return np.asarray(array * (1 + change), array.dtype)

    for is_even in [False] * _NUDGES + [True] * evenly:
        yield {name: nudge(x, is_even) for name, x in inputs.items()}


def _last_bit(dtype: str) -> float:
    return float(np.spacing(numpy_dtype(dtype).type(1)))
