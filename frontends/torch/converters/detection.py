"""torchvision's operators. They are known by name, so torchvision need not be imported."""

from __future__ import annotations

import math

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import shapes
from fusetune.frontends.algebra.algorithms.suppression import non_maximum_suppression
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.layers.regions import roi_align
from fusetune.frontends.algebra.tensor import Tensor


def _roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Tensor:
    images = shapes.select(rois, 1, 0).astype("int64")
    images = el.where(el.less(images, 0), images + x.shape[0], images)
    boxes = rois.slice(1, 1, None)
    return roi_align(
        x, boxes, images, (height, width), scale=scale, samples=samples, aligned=aligned
    )


def _suppress(boxes: Tensor, scores: Tensor, overlap: float) -> Tensor:
    """To torchvision, a box with swapped corners overlaps nothing, and NaN scores best."""
    if overlap < 0:
        raise ValueError(f"its threshold is {overlap}, and must not be negative")
    low = boxes.slice(1, 0, 2)
    corners = shapes.concat([low, el.maximum(low, boxes.slice(1, 2, None))], 1)
    scores = el.where(el.equal(scores, scores), scores, math.inf)
    corners, scores = corners.reshape([1, -1, 4]), scores.reshape([1, 1, -1])
    kept = non_maximum_suppression(corners, scores, scores.size, boxes.like(overlap), None)
    return shapes.select(kept, 1, 2)


CONVERTERS: dict[str, Converter] = {
    "torchvision::roi_align": _roi_align,
    "torchvision::nms": _suppress,
}
