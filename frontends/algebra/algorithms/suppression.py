"""Non-maximum suppression: of boxes that overlap, only the best is kept."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import tirx

from fusetune.core.size import most as greatest
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.algorithms.scans import true_positions
from fusetune.frontends.algebra.indexing import look_up
from fusetune.frontends.algebra.lengths import filled
from fusetune.frontends.algebra.loops import Variable, Vector, fixed
from fusetune.frontends.algebra.shapes import stack
from fusetune.frontends.algebra.symbols import bounds
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.tir.sizes import formula
from fusetune.tir.statements import Expr, integer, serial, when

Box = list[Expr]
"""The low corner's two coordinates, and then the high corner's."""


def _box(corners: Vector, number: Expr) -> Box:
    ends = [(corners[4 * number + i], corners[4 * number + 2 + i]) for i in (0, 1)]
    return [fixed(pick(*pair)) for pick in (tirx.min, tirx.max) for pair in ends]


def _overlaps(a: Box, b: Box, threshold: Expr) -> Expr:
    """Whether their intersection over their union exceeds the threshold."""
    sides = [fixed(tirx.min(a[2 + i], b[2 + i]) - tirx.max(a[i], b[i])) for i in (0, 1)]
    areas = [(each[2] - each[0]) * (each[3] - each[1]) for each in (a, b)]
    shared = sides[0] * sides[1]
    return tirx.all(sides[0] > 0, sides[1] > 0, shared / (areas[0] + areas[1] - shared) > threshold)


def _suppress(*operands: Any, boxes: int, classes: int, most: int) -> Any:
    """Give, for each class of each image, the numbers of its kept boxes, and then -1.

    parallel for each class of each image:
        list its eligible boxes
        while the list has any: keep the best, and drop from the list all that it overlaps
    """
    lists = formula(operands[1].shape[0]) // boxes

    def write(
        corners: Vector,
        scores: Vector,
        eligible: Vector,
        limit: Vector,
        quota: Vector,
        kept: Vector,
        left: Vector,
    ) -> None:
        with loops.parallel(lists) as number:
            own, image = fixed(number * boxes), fixed(number // classes * boxes)
            count, best = Variable(0), Variable(-1)

            def enlist(box: Expr) -> None:
                left[own + count.value] = box
                count.value += 1
                is_better = scores[own + box] > scores[own + best.value]
                with when(tirx.if_then_else(best.value < 0, True, is_better)):
                    best.value = box

            with serial(boxes) as box, when(eligible[own + box] > 0):
                enlist(box)
            with serial(most) as place:
                winner = fixed(tirx.Select(place < quota[0], best.value, integer(-1)))
                kept[number * most + place] = winner
                with when(winner >= 0):
                    chosen, rivals = _box(corners, image + winner), fixed(count.value)
                    count.value, best.value = 0, -1
                    with serial(rivals) as position:
                        rival = fixed(left[own + position].astype("int64"))
                        is_dropped = _overlaps(chosen, _box(corners, image + rival), limit[0])
                        with when(tirx.And(tirx.NE(rival, winner), tirx.Not(is_dropped))):
                            enlist(rival)

    outputs = [(lists * most, "int64"), (lists * boxes, "int32")]
    return loops.by_statements(write, operands, outputs)


def non_maximum_suppression(
    corners: Tensor, scores: Tensor, most: Tensor | int, overlap: Tensor, least_score: Tensor | None
) -> Tensor:
    """Return a row of (image, class, box) for each box that is kept, best first within a class.

    `corners` is [images, boxes, 4], with any two opposite corners, and `scores` is [images,
    classes, boxes]. A class keeps up to `most` boxes whose scores exceed `least_score`.
    """
    if scores.rank != 3 or corners.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {corners.shape} do not fit scores of {scores.shape}")
    _, classes, boxes = scores.shape
    quota = most if isinstance(most, Tensor) else Tensor(most)
    if (most := min(boxes, bounds(quota)[1], key=greatest)) <= 0 or not scores.size:
        return Tensor(np.zeros((0, 3), np.int64))
    scores = filled(scores, np.nan)
    eligible = el.equal(scores, scores) if least_score is None else el.greater(scores, least_score)
    operands = corners.relabelled(None), scores, eligible.astype("int8"), overlap, quota
    flat = (each.reshape([-1]) for each in operands)
    kept = emit_kernel("suppress", _suppress, *flat, boxes=boxes, classes=classes, most=most)
    places = true_positions(el.greater_equal(kept, 0))
    owners = el.floor_divide(places, most)
    box = el.maximum(look_up(kept, places, 0, "clip"), 0)
    return stack([el.floor_divide(owners, classes), el.remainder(owners, classes), box], 1)
