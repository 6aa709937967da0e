"""The matrices of Winograd's minimal filtering, derived by polynomial interpolation."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
Transforms = tuple[Matrix, Matrix, Matrix]

# Small points that come in pairs of opposite sign keep rounding errors low.
POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)


@cache
def transforms(outputs: int, taps: int, among: tuple[float, ...] = POINTS) -> Transforms:
    """Return (input, filter, output) such that correlating d with g gives O @ ((F @ g) * (I @ d)).

    Correlation is the transpose of polynomial multiplication, which is done by evaluating both
    factors at some points and at infinity, and interpolating the products.
    """
    size = outputs + taps - 1
    points = np.array(among[: size - 1])

    def evaluate(degree: int) -> Matrix:
        return np.vstack([np.vander(points, degree, increasing=True), np.eye(degree)[-1]])

    others = [np.delete(points, i) for i in range(size - 1)]
    numerators = [np.append(np.poly(roots)[::-1], 0) for roots in others]
    denominators = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    interpolate = np.vstack([*numerators, np.poly(points)[::-1]])
    return interpolate, evaluate(taps) / np.append(denominators, 1)[:, None], evaluate(outputs).T
