import math

import numpy as np

from fusetune.core.view import View


def sliced_by(view, axis, kept):
    return view.slice(axis, kept.start, len(kept), kept.step)


def random_step(rng, view, array):
    kind, rank = rng.integers(4), array.ndim
    if kind == 0:
        order = list(rng.permutation(rank))
        return view.permute(order), array.transpose(order)
    if kind == 1:
        shape, rest = [], array.size
        for _ in range(rng.integers(3)):
            shape.append(int(rng.choice([n for n in range(1, rest + 1) if rest % n == 0])))
            rest //= shape[-1]
        return view.reshape([*shape, rest]), array.reshape([*shape, rest])
    if kind == 2:
        axis = int(rng.integers(rank))
        part = slice(int(rng.integers(array.shape[axis])), None, int(rng.choice([1, 2, -1])))
        kept = range(array.shape[axis])[part]
        return sliced_by(view, axis, kept), array.take(kept, axis)
    shape = [2, *(3 if size == 1 else size for size in array.shape)]
    return view.broadcast(shape), np.broadcast_to(array, shape)


def test_chains_of_views_show_what_numpy_computes():
    rng, checked = np.random.default_rng(0), 0
    for _ in range(400):
        shape = [int(size) for size in rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5))]
        buffer = np.arange(math.prod(shape))
        view, array = View.dense(shape), buffer.reshape(shape)
        for _ in range(4):
            view, array = random_step(rng, view, array)
            if view is None:
                break
            np.testing.assert_array_equal(view.gather(buffer), array)
            positions = view.locate(list(np.indices(array.shape)))
            np.testing.assert_array_equal(np.broadcast_to(positions, array.shape), array)
            checked += 1
    assert checked > 1200


def test_heads_of_a_transposed_tensor_merge_without_a_copy():
    assert View.dense([4, 8, 16]).permute([1, 0, 2]).reshape([8, 64]).axes == (
        ((8, 16),),
        ((4, 128), (16, 1)),
    )


def test_a_reshape_across_a_transpose_needs_a_copy():
    assert View.dense([4, 6]).permute([1, 0]).reshape([4, 6]) is None


def test_a_slice_of_a_merged_axis_is_right_or_refused():
    data = np.arange(60)
    view = View.dense([3, 4, 5]).permute([2, 0, 1]).merge(2, 1)
    slices = [range(a, b, step) for a in range(15) for b in range(a + 1, 16) for step in (1, 2)]
    mapped = [(kept, sliced) for kept in slices if (sliced := sliced_by(view, 0, kept)) is not None]
    assert {range(3, 12), range(3, 6, 2)} <= {kept for kept, _ in mapped}
    for kept, sliced in mapped:
        np.testing.assert_array_equal(sliced.gather(data), view.gather(data)[list(kept)])
