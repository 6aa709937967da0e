"""The sizes of convolutions, pools, resizes and Fourier transforms."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from functools import reduce as fold
from typing import Any

import numpy as np

from fusetune.core.region import Whole
from fusetune.core.size import Size
from fusetune.frontends.algebra import resampling
from fusetune.frontends.algebra.windows import Window, make_windows
from fusetune.frontends.onnx.sizes.scalars import tabled, whole
from fusetune.frontends.onnx.sizes.values import Length, Rule, Sized, Step, applied, are_fixed

_REGULAR = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
"""The conventions by which a result's place follows from the scale alone."""


def _windows(x: Sized, taps: Sequence[int], placing: dict[str, Any]) -> list[Window]:
    pads = None if placing.get("auto_pad") == "VALID" else placing.get("pads")
    return make_windows(x.shape[2:], taps, placing.get("strides"), placing.get("dilations"), pads)


def _counts(step: Step, x: Sized, taps: Sequence[Length], placing: dict[str, Any]) -> list[Length]:
    region, auto_pad = step.region, placing.get("auto_pad", "")

    def count(w: Window, length: Whole) -> Whole:
        if "SAME" in auto_pad:
            total = region.maximum(w.span - 1 - (length - 1) % w.stride, 0)
            before = region.note((total + (auto_pad != "SAME_UPPER")) // 2)
            region.note(region.note(total) - before)
            return (length - 1) // w.stride + 1
        w = w.rounding_up() if placing.get("ceil_mode") else w
        room = w.before + length + w.after - w.span
        step.require(operator.ge, room, 0, "has a window larger than its padded input")
        return room // w.stride + 1

    windows = _windows(x, list(map(step.pinned, taps)), placing)
    return [applied(lambda n, w=w: count(w, n), w.length) for w in windows]


def _conv(step: Step, x: Sized, weight: Sized, *_: Any, **placing: Any) -> Sized:
    return x.shaped([x.shape[0], weight.shape[0], *_counts(step, x, weight.shape[2:], placing)])


def _nhwc_conv(step: Step, x: Sized, weight: Sized, *_: Any, **placing: Any) -> Sized:
    image = x.shaped([x.shape[0], x.shape[-1], *x.shape[1:-1]])
    counts = _counts(step, image, weight.shape[1:-1], placing)
    return x.shaped([x.shape[0], *counts, weight.shape[0]])


def _conv_transpose(step: Step, x: Sized, weight: Sized, *_: Any, **placing: Any) -> Sized:
    windows = _windows(x, list(map(step.pinned, weight.shape[2:])), placing)
    extras = np.broadcast_to(placing.get("output_padding") or 0, len(windows)).tolist()
    lengths = []
    for i, (w, extra) in enumerate(zip(windows, extras, strict=True)):
        whole_length = (w.length - 1) * w.stride + w.span + extra
        if given := placing.get("output_shape"):
            lengths.append(given[i - len(windows)])
            step.pinned(whole_length)
        elif "SAME" in placing.get("auto_pad", ""):
            lengths.append(w.length * w.stride)
        else:
            lengths.append(whole_length - w.before - w.after)
    return x.shaped([x.shape[0], weight.shape[1] * placing.get("group", 1), *lengths])


def _pool(step: Step, x: Sized, **placing: Any) -> tuple[Sized, Sized]:
    shape = [*x.shape[:2], *_counts(step, x, placing["kernel_shape"], placing)]
    return x.shaped(shape), x.shaped(shape, "int64")


def _unpool(
    step: Step, x: Sized, indices: Sized, output_shape: Any = None, **placing: Any
) -> Sized:
    windows = _windows(x, placing["kernel_shape"], placing)
    lengths = [(w.length - 1) * w.stride + w.taps - w.before - w.after for w in windows]
    return x.shaped(step.entries(output_shape) or [*x.shape[:2], *lengths])


def _col2im(step: Step, x: Sized, image_shape: Sized, block_shape: Sized, **_: Any) -> Sized:
    channels = x.shape[1] // int(np.prod(step.fixed(block_shape)))
    return x.shaped([x.shape[0], channels, *step.entries(image_shape)])


def _scaled(step: Step, length: Length, factor: Any) -> Length:
    if factor == 1:
        return length
    return whole(step, tabled(step, lambda n, f: np.trunc(n * f), "float32", length, factor))


def _fitted(step: Step, lengths: Sequence[Whole], counts: Sequence[Whole], policy: str) -> Any:
    """Return the one scale that keeps the aspect ratio."""
    ratios = [tabled(step, np.divide, "float64", *p) for p in zip(counts, lengths, strict=True)]
    pick = np.minimum if policy == "not_larger" else np.maximum
    return fold(partial(tabled, step, pick, "float64"), ratios)


def _resize(
    step: Step, x: Sized, roi: Any = None, scales: Any = None, sizes: Any = None, **how: Any
) -> Sized:
    axes = how.get("axes") or range(x.rank)
    lengths, counts = [x.shape[axis] for axis in axes], step.entries(sizes)
    factors: list[Any] = [None] * len(axes)
    if not counts:
        factors = step.fixed(scales or roi)
        counts = [_scaled(step, *pair) for pair in zip(lengths, factors, strict=True)]
    elif (policy := how.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        factors = [factor := step.pinned(_fitted(step, lengths, counts, policy))] * len(axes)
        rounded = partial(tabled, step, lambda n: np.floor(n * factor + 0.5), "float64")
        counts = [whole(step, rounded(each)) for each in lengths]
    for axis, length, count, factor in zip(axes, lengths, counts, factors, strict=True):
        is_same = count == length and factor in (None, 1)
        if not (is_same or are_fixed(length, count)) and _is_moving(
            step, x, length, count, factor, how
        ):
            step.moving.add(axis % x.rank)
        x = x.with_length(axis, count)
    return x


def _is_moving(
    step: Step, x: Sized, length: Whole, count: Whole, factor: Any, how: dict[str, Any]
) -> bool:
    """Tell whether each call must compute an axis's taps. Otherwise their table only grows."""
    mode, is_old = how.get("mode", "nearest"), step.opset < 11
    convention = "asymmetric" if is_old else how.get("coordinate_transformation_mode", "half_pixel")
    if convention in ("align_corners", "pytorch_half_pixel"):
        # These put a lone result at the start of the axis, whatever its length.
        step.region.holds(operator.gt, count, 1)
    is_by_lengths = factor is None or convention == "align_corners"
    if factor is None and isinstance(length, Size):
        factor = length.exactly_into(count)
        factor = factor if isinstance(factor, int) else None
    is_regular = factor is not None and convention in _REGULAR
    if mode == "cubic" or how.get("antialias") or convention == "tf_crop_and_resize":
        if not is_regular or how.get("exclude_outside"):
            step.fixed([length, count])
        return False
    if mode == "linear":
        # TVM simplifies the kernel for these wherever their ratio happens to be plain.
        is_steady = (factor is not None and not factor % 1) or (
            are_fixed(count) and step.region.is_always(operator.ne, count, length)
        )
        is_stretched = is_by_lengths and is_steady and convention in resampling.STRETCHES
        is_float32 = x.dtype != "float64" and not x.is_constant
        return not (
            is_regular
            or (is_stretched and is_float32 and step.region.is_always(operator.gt, count, 1))
        )
    if not is_regular or factor % 1:
        return True
    rule = "floor" if is_old else how.get("nearest_mode", "round_prefer_floor")
    sample = resampling.source_coordinates(convention, 3, 3 * int(factor), factor)
    return bool(
        (resampling.rounded(sample, rule).clip(0, 2) != np.arange(3).repeat(int(factor))).any()
    )


def _dft(
    step: Step,
    x: Sized,
    dft_length: Any = None,
    axis: Any = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Sized:
    (axis,) = step.fixed(axis) or [1 if step.opset < 20 else -2]
    is_to_real, given = inverse and onesided, step.pinned(x.shape[axis])
    (length,) = step.fixed(dft_length) or [2 * (given - 1) if is_to_real else given]
    kept = length // 2 + 1 if onesided and not inverse else length
    return x.with_length(axis, kept).with_length(-1, 1 if is_to_real else 2)


def _stft(
    step: Step,
    x: Sized,
    hop: Sized,
    window: Any = None,
    frame_length: Any = None,
    onesided: int = 1,
) -> Sized:
    (length,) = step.fixed(frame_length) or [step.pinned(window.size if window else x.shape[1])]
    step.require(operator.ge, x.shape[1], length, "has too few samples for a frame")
    frames = (x.shape[1] - length) // step.fixed(hop)[0] + 1
    return x.shaped([x.shape[0], frames, length // 2 + 1 if onesided else length, 2])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Conv", "DeformConv", "com.microsoft.FusedConv"], _conv),
    "ConvInteger": lambda step, x, *rest, **placing: _conv(
        step, x.shaped(x.shape, "int32"), *rest, **placing
    ),
    "com.microsoft.NhwcConv": _nhwc_conv,
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], _pool),
    "MaxUnpool": _unpool,
    "Col2Im": _col2im,
    "Resize": _resize,
    "Upsample": lambda step, x, scales, **how: _resize(step, x, None, scales, **how),
    "DFT": _dft,
    "STFT": _stft,
}
