"""ONNX's operators that read an image between its pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter, integer, integers, known
from fusetune.frontends.algebra.layers import resampling
from fusetune.frontends.algebra.layers.regions import roi_align
from fusetune.frontends.algebra.layers.sampling import sample_grid
from fusetune.frontends.algebra.live_shapes import matched
from fusetune.frontends.algebra.shapes import along, select
from fusetune.frontends.algebra.symbols import ratio, settled
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.onnx.converters.node import Node


def _extents(
    lengths: Sequence[int], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[int, Tensor]]:
    """Return each axis's new length, and its scale in float64."""
    given = sizes or scales
    if given is None or given.size != len(lengths):
        raise ValueError(f"it needs either scales or sizes for {len(lengths)} axes")
    if not sizes:
        factors = [settled(select(given.reshape([-1]), 0, i)) for i in range(given.size)]
        products = (each.like(length) * each for length, each in zip(lengths, factors, strict=True))
        counts = [integer(each.astype("int64"), "scales") for each in products]
        return [
            (count, each.astype("float64")) for count, each in zip(counts, factors, strict=True)
        ]
    counts = integers(sizes, "sizes")
    factors = list(map(ratio, counts, lengths))
    if policy == "stretch":
        return list(zip(counts, factors, strict=True))
    if policy not in ("not_larger", "not_smaller"):
        raise ValueError(f"keep_aspect_ratio_policy={policy!r} is not supported")
    factor = settled(fold(el.minimum if policy == "not_larger" else el.maximum, factors))
    return [(integer((factor * n + 0.5).astype("int64"), "sizes"), factor) for n in lengths]


def _present(value: Any) -> Tensor | None:
    """Opset 11 needs an empty tensor in the place of an operand that is left out."""
    x = value if isinstance(value, Tensor | None) else Tensor(np.float32(value))
    return x if x and x.size else None


def _cropped(length: int, count: int, start: float, end: float) -> Array:
    fractions = np.linspace(start, end, count) if count > 1 else np.array([(start + end) / 2])
    return np.asarray(fractions * (length - 1), np.float32)


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Node,
) -> Tensor:
    if mode not in ("nearest", "linear", "cubic"):
        raise ValueError(f"the mode {mode!r} is not supported")
    convention = coordinate_transformation_mode
    if node.opset < 11:
        scales, convention = scales or roi, "asymmetric"
    chosen, scales = [x.axis(axis) for axis in axes or range(x.rank)], _present(scales)
    lengths = [x.shape[axis] for axis in chosen]
    extents = _extents(lengths, scales, _present(sizes), keep_aspect_ratio_policy)
    nearest, inside = {}, Tensor(True)
    is_by_sizes = not scales and keep_aspect_ratio_policy == "stretch"
    by_lengths = convention if is_by_sizes or convention == "align_corners" else None
    for i, (axis, length, (count, scale)) in enumerate(zip(chosen, lengths, extents, strict=True)):
        if convention == "tf_crop_and_resize":
            places = _cropped(
                int(length), int(count), *known(roi, "roi").ravel()[i :: len(chosen)].tolist()
            )
            at, is_inside = Tensor(places), Tensor((places >= 0) & (places <= length - 1))
            inside = el.both(inside, along(is_inside, axis, x.rank))
        elif scale.array == 1:
            continue
        else:
            at = resampling.source_coordinates(convention, length, count, scale)
        if mode == "nearest":
            is_old = node.opset < 11
            rule = ("ceil" if el.less(scale, 1).formula else "floor") if is_old else nearest_mode
            nearest[axis] = resampling.nearest_indices(at, rule)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            kind = resampling.Filter(cubic, scale if antialias else None, bool(exclude_outside))
            x = resampling.interpolate(x, axis, at, kind, by_lengths)
    return el.where(inside, resampling.pick_nearest(x, nearest), extrapolation_value)


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    return sample_grid(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


def _roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    node: Node,
) -> Tensor:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    if (convention := coordinate_transformation_mode or default) not in (
        "half_pixel",
        "output_half_pixel",
    ):
        raise ValueError(f"the coordinate transformation {convention!r} is not supported")
    boxes, images = matched([boxes, images])
    return roi_align(
        x,
        boxes,
        images,
        (output_height, output_width),
        scale=spatial_scale,
        samples=sampling_ratio,
        aligned=convention == "half_pixel",
        mode=mode,
    )


CONVERTERS: dict[str, Converter] = {
    "Resize": _resize,
    "Upsample": lambda x, scales, *, mode="nearest", node: _resize(
        x, None, scales, mode=mode, node=replace(node, opset=10)
    ),
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
}
