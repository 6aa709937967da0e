"""Compares the integers that a module stores with its reference, one quantiser after another.

Each must be a right rounding of what the reference computes from the module's own earlier integers.
So a rounding that falls the other way never spreads, and any other difference shows at once.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.core.precision import FULL, Precision
from fusetune.frontends.model import Model
from fusetune.frontends.steering import Rounding
from fusetune.measure.compare import compare
from fusetune.measure.second_opinions import nudges

_SLACK = 0.1
"""Before it is rounded, a value may be off by this, times the tolerance and the whole range."""
_HIDDEN_IN_A_ROW = 3
"""All ways are tried in which so many quantisers inside one kernel can fall."""
_USUAL_SHARE = 0.1
"""A layer's usual error, over the most that its precision allows."""


def follow_roundings(
    model: Model,
    inputs: Mapping[str, Array],
    stored: Mapping[str, Array],
    tolerance: float,
    precision: Precision = FULL,
) -> Sequence[Array]:
    """Return the reference's outputs, from the `stored` integers. Raise unless those are right.

    A quantiser whose result never leaves its kernel is hidden. Where it is near a tie, what follows
    it may agree with either way of rounding it. Where the module rounds floats to a `precision`
    between its quantisers too, what rounding does not explain is held to the rule for a model's
    outputs, which allows for an ill-conditioned model.
    """
    assert model.steered is not None
    walk = _Walk(stored, tolerance, precision != FULL)
    outputs = model.steered(inputs, walk)
    for ways in range(2**_HIDDEN_IN_A_ROW if walk.hidden else 0):
        if walk.doubts:
            walk.ways, walk.hidden = ways, 0
            model.steered(inputs, walk)
    if walk.doubts and precision != FULL:
        others = []
        for each in nudges(inputs, _USUAL_SHARE * precision.kernel_tolerance):
            others.append(_Walk(stored, np.inf, False, walk.doubts))
            model.steered(each, others[-1])
        for name in list(walk.doubts):
            nudged = [each.seen[name][1] for each in others]
            if _is_near(*walk.seen[name], tolerance, nudged):
                del walk.doubts[name]
    for name, (places, distances) in walk.doubts.items():
        raise FusetuneError(
            f"the quantised tensor {name!r} disagrees with {model.reference.name}: {len(places)} "
            f"of its {stored[name].size} elements are no rounding of the right value, but up to "
            f"{distances.max():.2f} steps from it. No module was written; if the model is this "
            "sensitive to rounding, raise --tolerance, and else please report it"
        )
    return outputs


class _Walk:
    """`doubts` has the places of each tensor that no run has explained, and how far off they are.

    The bits of `ways` say in turn whether a hidden quantiser's near ties go up or down. `seen` has
    the module's integers and the reference's values, of the tensors that are `watched` or in doubt.
    """

    def __init__(
        self,
        stored: Mapping[str, Array],
        tolerance: float,
        rounds_floats: bool,
        watched: Container[str] = (),
    ) -> None:
        self._stored, self._tolerance, self._rounds_floats = stored, tolerance, rounds_floats
        self.doubts: dict[str, tuple[Array, Array]] = {}
        self._watched, self.seen = watched, dict[str, tuple[Array, Array]]()
        self.ways: int | None = None
        self.hidden = 0

    def __call__(self, rounding: Rounding) -> Array:
        own, whole = rounding.integers, np.iinfo(rounding.integers.dtype)
        slack = _SLACK * self._tolerance * (whole.max - whole.min)
        if (ours := self._stored.get(rounding.name)) is None:
            self.hidden += 1
            if self.ways is None:
                return own
            lean = min(slack, 0.49) * (1 if self.ways >> self.hidden % _HIDDEN_IN_A_ROW & 1 else -1)
            leaning = np.where(np.isnan(rounding.exact), own, np.rint(rounding.exact + lean))
            return np.asarray(leaning, own.dtype)
        # The module may hold a tensor of int8 in uint8.
        ours = (ours if ours.dtype == own.dtype else (ours ^ 128).view(own.dtype)).reshape(
            own.shape
        )
        if self._rounds_floats and _is_near(ours, rounding.exact, self._tolerance):
            self.doubts.pop(rounding.name, None)
        elif self.ways is None or rounding.name in self.doubts:
            places = self.doubts.pop(rounding.name, [np.arange(own.size)])[0]
            distances = np.abs(ours.ravel()[places] - np.ravel(rounding.exact)[places])
            if (is_off := distances > 0.5 + slack).any():
                self.doubts[rounding.name] = places[is_off], distances[is_off]
        if rounding.name in self._watched or rounding.name in self.doubts:
            self.seen[rounding.name] = ours, rounding.exact
        return np.array(ours)


def _is_near(integers: Array, exact: Array, tolerance: float, nudged: Sequence[Array] = ()) -> bool:
    """Both are taken from their mean, since a zero point says nothing of their size."""
    exact = np.where(np.isnan(exact), integers, exact).astype(float)
    nearest, mean = exact.clip(integers - 0.5, integers + 0.5), exact.sum() / max(exact.size, 1)
    others = [each - mean for each in nudged]
    return compare(nearest - mean, exact - mean, tolerance, others).problem is None
