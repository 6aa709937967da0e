"""The discrete Fourier transform, as products with constant matrices.

A short length is one product. A longer one is split into two factors, and a long prime becomes a
convolution whose length is a power of two. So no matrix grows with the length.
"""

from __future__ import annotations

from math import isqrt

import numpy as np

from fusetune.core.arrays import Array
from fusetune.frontends.algebra.elementwise import where
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.shapes import concat, flip, pad
from fusetune.frontends.algebra.tensor import Tensor, arrays_of, derived

_LONGEST_PRODUCT, _SHORTEST_FOLD = 512, 128

Pair = tuple[Tensor, Tensor]
"""A real part and an imaginary one."""


def dft(real: Tensor, imag: Tensor | None, axis: int, *, inverse: bool, kept: int) -> Pair:
    """Return the first `kept` bins, which are not divided by the length in either direction."""
    length = real.shape[real.axis(axis)]
    if not real.is_float or (imag and (imag.dtype, imag.shape) != (real.dtype, real.shape)):
        raise ValueError("it needs real and imaginary parts of one shape and one type of float")
    if not 1 <= kept <= length:
        raise ValueError(f"it asks for {kept} bins of a transform of length {length}")
    real, imag = real.move(axis, -1), imag and imag.move(axis, -1)
    if arrays := arrays_of([real, imag or real.like(0)]):
        signal = arrays[0] + 1j * arrays[1].astype(np.float64)
        bins = (np.fft.ifft(signal, norm="forward") if inverse else np.fft.fft(signal))[..., :kept]
        result = _constants(bins, real.dtype, real, imag or real)
    else:
        result = _transform(real, imag, 1 if inverse else -1, kept)
    if imag is None and length > _LONGEST_PRODUCT:
        # Rounding noise in a bin that must be real would decide the sign of its angle.
        result = result[0], where(Tensor(2 * np.arange(kept) % length != 0), result[1], 0)
    return result[0].move(-1, axis), result[1].move(-1, axis)


def _roots(powers: Array, order: int) -> Array:
    """Return exp(2πi * powers / order), which is exact at each quarter turn."""
    roots = np.exp(2j * np.pi / order * (powers % order))
    return np.asarray(np.where(4 * powers % order == 0, roots.round(), roots))


def _constants(values: Array, dtype: str, *sources: Tensor) -> Pair:
    return derived(values.real.astype(dtype), sources), derived(values.imag.astype(dtype), sources)


def _times(real: Tensor, imag: Tensor | None, factors: Array) -> Pair:
    cos, sin = _constants(factors, real.dtype)
    if imag is None:
        return real * cos, real * sin
    return real * cos - imag * sin, real * sin + imag * cos


def _transform(real: Tensor, imag: Tensor | None, sign: int, kept: int) -> Pair:
    """Transform the last axis. `sign` is that of the exponent."""
    length = real.shape[-1]
    if length <= _LONGEST_PRODUCT:
        return _by_product(real, imag, sign, kept)
    factor = next(n for n in range(isqrt(length), 0, -1) if length % n == 0)
    if factor == 1:
        return _by_chirps(real, imag, sign, kept)
    return _by_factors(real, imag, sign, kept, factor)


def _by_product(real: Tensor, imag: Tensor | None, sign: int, kept: int) -> Pair:
    length = real.shape[-1]
    roots = _roots(sign * np.outer(np.arange(length), np.arange(kept)), length)
    if imag is None and length >= _SHORTEST_FOLD:
        return _by_symmetry(real, roots)
    rows = roots if imag is None else np.concatenate([roots, 1j * roots])
    matrix = Tensor(np.concatenate([rows.real, rows.imag], 1).astype(real.dtype))
    both = matmul(real if imag is None else concat([real, imag], -1), matrix)
    return both.slice(-1, 0, kept), both.slice(-1, kept, None)


def _by_symmetry(signal: Tensor, roots: Array) -> Pair:
    """Samples j and -j meet the same cosines and opposite sines, which halves the products."""
    length, half = len(roots), len(roots) // 2
    front, back = signal.slice(-1, 1, half + 1), flip(signal.slice(-1, length - half, None), [-1])
    # The middle sample of an even length is its own partner.
    shares = np.where(2 * np.arange(half + 1) == length, 0.5, 1)[:, None]
    cos, sin = _constants(roots[: half + 1] * shares, signal.dtype)
    even = concat([signal.slice(-1, 0, 1), front + back], -1)
    return matmul(even, cos), matmul(front - back, sin.slice(0, 1, None))


def _by_factors(real: Tensor, imag: Tensor | None, sign: int, kept: int, rows: int) -> Pair:
    """Lay the signal out in `rows`. Transform its columns, twiddle, and transform its rows."""
    *batch, length = real.shape
    columns = length // rows

    def by_column(x: Tensor) -> Tensor:
        return x.reshape([*batch, rows, columns]).move(-1, -2)

    first = _transform(by_column(real), imag and by_column(imag), sign, rows)
    twiddles = _roots(sign * np.outer(np.arange(columns), np.arange(rows)), length)
    real, imag = (each.move(-1, -2) for each in _times(*first, twiddles))
    second = _transform(real, imag, sign, -(-kept // rows))
    real, imag = (each.move(-1, -2).reshape([*batch, -1]).slice(-1, 0, kept) for each in second)
    return real, imag


def _by_chirps(real: Tensor, imag: Tensor | None, sign: int, kept: int) -> Pair:
    """Bluestein's way: jk = (j² + k² - (k - j)²) / 2 makes the transform a convolution."""
    length = real.shape[-1]
    size = 1 << (length + kept - 2).bit_length()
    chirp = _roots(sign * np.arange(length) ** 2, 2 * length)
    kernel, lags = np.zeros(size, complex), np.arange(1 - length, kept)
    kernel[lags] = chirp[abs(lags)].conj()
    widths = [*[(0, 0)] * (real.rank - 1), (0, size - length)]
    real, imag = (pad(each, widths) for each in _times(real, imag, chirp))
    product = _times(*_transform(real, imag, -1, size), np.fft.fft(kernel) / size)
    return _times(*_transform(*product, 1, kept), chirp[:kept])
