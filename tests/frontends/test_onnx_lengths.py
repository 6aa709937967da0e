"""Branches, slices and lengths that depend on the inputs' values."""

import numpy as np
import pytest
from networks import randn
from onnx_graphs import SLOW_ON_A_GPU, TARGETS, checked, parsed

import fusetune
from fusetune import FusetuneError

FLOATS = {"half": np.float32(0.5), "zero": np.float32(0), "end": np.int64([2**63 - 1])}


def scene(seed, shift=0.0):
    corners = np.random.default_rng(seed).uniform(0, 6, (1, 40, 2)).astype(np.float32)
    return {
        "boxes": np.concatenate([corners, corners + 2 + abs(randn(1, 40, 2, seed=seed))], -1),
        "scores": randn(1, 3, 40, seed=seed) + np.float32(shift),
        "image": randn(1, 4, 9, 10, seed=seed),
    }


SCENES = scene(0), scene(1, -1.5), scene(2, -20), scene(3, 20)


@pytest.mark.parametrize("target", TARGETS)
def test_a_detector_gives_its_boxes_at_their_true_number(target):
    lines = """
        ROWS = NonMaxSuppression(boxes, scores, i5, half, half)
        CLASSES = Gather<axis = 1>(ROWS, n1)
        pairs = Gather<axis = 1>(ROWS, image_and_box)
        kept = GatherND(boxes, pairs)
        confidence = GatherND(scores, ROWS)
        count = Shape(confidence)
        k = Min(count, i7)
        BEST, order = TopK(confidence, k)
        BOXES = Gather(kept, order)
    """
    model = parsed(lines, SCENES[0], FLOATS | {"image_and_box": [0, 2]})
    checked(model, *SCENES, target=target)


@pytest.mark.parametrize("target", SLOW_ON_A_GPU)
def test_a_detector_that_thresholds_first_and_pools_its_boxes_after(target):
    lines = """
        best = ReduceMax<keepdims = 0>(scores, first_two)
        is_good = Greater(best, half)
        places = NonZero(is_good)
        rows = Transpose(places)
        good = GatherND(best, rows)
        all = Squeeze(boxes, i0)
        candidates = Compress<axis = 0>(all, is_good)
        number = Size(candidates)
        is_empty = Equal(number, n0)
        kept = If(is_empty) <
            then_branch = none () => (int64[0] empty) { empty = Constant<value = int64[0] {}>() },
            else_branch = some () => (int64[?] numbers) {
                batch = Unsqueeze(candidates, i0)
                classes = Unsqueeze(good, first_two)
                selected = NonMaxSuppression<center_point_box = 1>(batch, classes, end, half)
                column = Gather<axis = 1>(selected, i2)
                numbers = Squeeze(column, i1)
            }>
        first = Slice(kept, i0, i6)
        BOXES = Gather(candidates, first)
        count = Shape(first)
        images = ConstantOfShape<value = int64[1] {0}>(count)
        pooled = RoiAlign<output_height = 2, output_width = 3>(image, BOXES, images)
        FEATURES = Flatten(pooled)
    """
    checked(parsed(lines, SCENES[0], FLOATS | {"first_two": [0, 1]}), *SCENES, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_live_axis_is_reshaped_joined_sliced_and_written(target):
    lines = """
        column = Gather<axis = 1>(x, n0)
        other = Gather<axis = 1>(x, n1)
        is_up = Greater(column, zero)
        is_high = Greater(other, half)
        a = Compress<axis = 0>(x, is_up)
        b = Compress<axis = 0>(x, is_high)
        JOINED = Concat<axis = 0>(a, x, b)
        SHAPE = Shape(JOINED)
        count = Slice(SHAPE, i0, i1)
        width = Slice(SHAPE, i1, i2)
        target = Concat<axis = 0>(count, i2, i_1)
        SPLIT = Reshape(JOINED, target)
        across = Transpose(a)
        FLAT = Reshape(across, i_1)
        two_rows = Concat<axis = 0>(i2, i_1)
        REFOLDED = Reshape(a, two_rows)
        LAST = Slice(a, i_3, end)
        BACKWARDS = Slice(a, i_2, i0, i0, i_2)
        size = Squeeze(count)
        NUMBERS = Range(n1, size, n2)
        wide = Concat<axis = 0>(count, width)
        row = Gather(x, i0)
        SPREAD = Expand(row, wide)
        repeats = Concat<axis = 0>(count, i1)
        TILED = Tile(row, repeats)
        FRONT, BACK = Split<num_outputs = 2>(JOINED)
        is_big = Greater(a, half)
        PLACES = NonZero(is_big)
        pairs = Transpose(PLACES)
        BIG = GatherND(a, pairs)
        less = Neg(BIG)
        WRITTEN = ScatterND(a, pairs, less)
        winners = ArgMax<axis = 1>(a)
        PEAKS = GatherElements<axis = 1>(a, winners)
        MEAN = ReduceMean(JOINED, i0)
        rows = Shape<end = 1>(a)
        missing = Sub(i7, rows)
        pads = Concat<axis = 0>(i0, i1, missing, i0)
        padded = Pad(a, pads, half)
        FIXED = Softmax<axis = 0>(padded)
    """
    cases = [{"x": randn(7, 4, seed=seed) + shift} for seed, shift in enumerate((0, 0, 9, -9))]
    checked(parsed(lines, cases[0], FLOATS), *cases, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_unique_entries_and_rows(target):
    lines = """
        A, B, C, D = Unique(x)
        E, F, G, H = Unique<axis = 0, sorted = 0>(x)
        is_positive = Greater(x, zero)
        flags = Reshape(is_positive, i_1)
        some = Compress(x, flags)
        I, J, K, L = Unique<sorted = 0>(some)
    """
    cases = [{"x": np.round(randn(11, 3, seed=n) * n / 2)} for n in (1, 2, 9)]
    checked(parsed(lines, cases[0], FLOATS), *cases, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_branch_not_taken_neither_fails_nor_leaks(target):
    lines = """
        Y = If(flag) <
            then_branch = yes () => (float[3] a) { row = Gather(table, at) a = Mul(row, x) },
            else_branch = no () => (float[3] b) { negated = Neg(x) b = Sqrt(negated) }>
    """

    def case(flag, at, sign):
        return {"flag": np.array(flag), "at": np.array(at), "x": sign * abs(randn(3))}

    model = parsed(lines, case(True, 0, 1), {"table": randn(5, 3)})
    module = checked(model, case(True, -2, 1), case(False, 99, -1), target=target)
    with pytest.raises(FusetuneError, match="indices of Gather"):
        module.run(case(True, 99, 1))


def test_a_loop_may_end_early():
    lines = """
        LAST, STEPS = Loop(n5, always, x) <
            body = trip (int64 i, bool go, float[3] old) => (bool more, float[3] new, float[3] s) {
                new = Add(old, old)
                s = Neg(new)
                peak = ReduceMax<keepdims = 0>(new)
                more = Less(peak, half)
            }>
    """
    cases = [{"x": abs(randn(3)) * scale} for scale in (0.05, 1e-4, 9)]
    checked(parsed(lines, cases[0], FLOATS | {"always": True}), *cases)


@pytest.mark.parametrize("target", TARGETS)
def test_a_slice_takes_its_bounds_from_inputs(target):
    lines = """
        stop = Add(start, i3)
        starts = Concat<axis = 0>(i1, start)
        stops = Concat<axis = 0>(end, stop)
        window = Slice(x, starts, stops)
        MIXED = MatMul(window, w)
        REST = Slice(x, start, end, i1)
        first = Squeeze(start)
        last = Squeeze(stop)
        PLACES = Range(first, last, n1)
    """
    cases = [{"x": randn(3, 10), "start": np.int64([n])} for n in (2, 0, 7, -4, -10, 8, -3)]
    model = parsed(lines, cases[0], FLOATS | {"w": randn(3, 5)})
    module = checked(model, *cases[:5], target=target)
    for outside in cases[5:]:
        with pytest.raises(FusetuneError, match="starts of Slice"):
            module.run(outside)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("Y = Slice(x, at, i_1_twice)", "two axes whose lengths depend"),
        ("Y = Expand(x, at)", "shape depends on the values of the inputs"),
        ("p = NonZero(x) f = Cast<to = 1>(p) Y = Softmax(f)", "would mix the entries"),
        (
            "Y = If(flag) <then_branch = a () => (p) { p = Neg(x) },"
            "else_branch = b () => (q) { q = Transpose(x) }>",
            r"shapes \(1, 4\) and \(4, 1\)",
        ),
    ],
)
def test_what_has_no_fixed_capacity_is_refused(lines, message):
    inputs = {"x": randn(1, 4), "at": np.int64([1, 1]), "flag": np.array(True)}
    with pytest.raises(FusetuneError, match=message):
        fusetune.build(parsed(lines, inputs, {"i_1_twice": [9, 9]}))
