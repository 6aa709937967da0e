"""ONNX's Fourier transforms. A last axis of 2 holds a complex number, and of 1 a real one."""

from __future__ import annotations

import numpy as np

from fusetune.frontends.algebra.algorithms.fourier import dft
from fusetune.frontends.algebra.converters import Converter, integer, known
from fusetune.frontends.algebra.indexing import take
from fusetune.frontends.algebra.shapes import along, pad, select, stack, unsqueeze
from fusetune.frontends.algebra.tensor import Tensor, iota
from fusetune.frontends.onnx.converters.node import Node, dtype_name
from fusetune.frontends.onnx.precision import cast


def _parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"its signal has the shape {x.shape}, whose last axis is not of 1 or 2")
    return select(x, -1, 0), select(x, -1, 1) if x.shape[-1] == 2 else None


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    return pad(x, [(0, (length - size) * (i == axis)) for i, size in enumerate(x.shape)])


def _dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Tensor:
    axis = x.axis((1 if node.opset < 20 else -2) if axis is None else integer(axis, "axis"))
    if axis == x.rank - 1:
        raise ValueError("its axis is the last one, which holds the real and imaginary parts")
    is_to_real = inverse and onesided
    length = 2 * (x.shape[axis] - 1) if is_to_real else x.shape[axis]
    if (length := integer(dft_length, "dft_length") if dft_length else length) < 1:
        raise ValueError(f"its length is {length}")
    if is_to_real:
        # A bin stands for its mirror image too, which has the same effect on the real part.
        bins = np.arange(length // 2 + 1)
        counts = Tensor(np.where(2 * bins % length, 2, 1)).astype(x.dtype)
        x = _resized(x, axis, len(bins)) * along(counts, axis, x.rank)
    kept = length // 2 + 1 if onesided and not inverse else length
    parts = dft(*_parts(_resized(x, axis, length)), axis, inverse=bool(inverse), kept=kept)
    result = stack(parts[:1] if is_to_real else parts, -1)
    return result / length if inverse else result


def _stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    # torch's exporter leaves out the last axis of a real signal, and ONNX Runtime accepts that.
    signal = unsqueeze(signal, [2]) if signal.rank == 2 else signal
    if signal.rank != 3:
        raise ValueError(f"its signal has the shape {signal.shape}, and not [batch, time, 1 or 2]")
    step, samples = integer(frame_step, "frame_step"), signal.shape[1]
    length = window.size if window else samples
    length = integer(frame_length, "frame_length") if frame_length else length
    if window and window.shape != (length,):
        raise ValueError(
            f"its window has the shape {window.shape}, and its frames {length} samples"
        )
    if step < 1 or not 1 <= length <= samples:
        raise ValueError(f"{samples} samples have no frames of {length} that are {step} apart")
    places = iota((samples - length) // step + 1).reshape([-1, 1]) * step + iota(length)

    def framed(part: Tensor) -> Tensor:
        return take(part, places, 1) * window if window else take(part, places, 1)

    real, imag = _parts(signal)
    kept = length // 2 + 1 if onesided else length
    return stack(dft(framed(real), imag and framed(imag), 2, inverse=False, kept=kept), -1)


def _mel_weights(
    bands: Tensor,
    dft_length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Each band is a triangle whose corners lie on bins. The standard leaves the top one unused."""
    count, length = integer(bands, "num_mel_bins"), integer(dft_length, "dft_length")
    edges = (np.log1p(known(each, "range").item() / 700) for each in (lowest, highest))
    hertz = 700 * np.expm1(np.linspace(next(edges), next(edges), count + 2, endpoint=False))
    corners = np.floor((length + 1) * hertz / integer(rate, "sample_rate"))
    bins = np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (bins - left) / (peak - left).clip(1), (right - bins) / (right - peak).clip(1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling)).clip(0)
    return cast(Tensor(weights), dtype_name(output_datatype))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft, "MelWeightMatrix": _mel_weights}
