"""ONNX's operators that make, rearrange and index tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import indexing, shapes
from fusetune.frontends.algebra.converters import Converter, integer, integers, known
from fusetune.frontends.algebra.literals import judged
from fusetune.frontends.algebra.live_shapes import indexable, matched
from fusetune.frontends.algebra.tensor import Tensor, iota
from fusetune.frontends.onnx.converters.node import dtype_name
from fusetune.frontends.onnx.precision import cast, source_dtype


def _constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    for numbers, dtype in (
        *((each, np.float32) for each in (value_float, value_floats)),
        *((each, np.int64) for each in (value_int, value_ints)),
    ):
        if numbers is not None:
            return judged(Tensor(np.array(numbers, dtype)))
    if (tensor := value or sparse_value) is None:
        raise ValueError("it has no value")
    return tensor


def _eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = indexing.positions(x.shape)
    eye = el.equal(columns - rows, k).astype("float32").relabelled(x.live)
    return cast(eye, dtype_name(dtype) if dtype else source_dtype(x))


def _blocks(mode: str, channels: int, size: int) -> tuple[list[int], list[int]]:
    """Return how channels split, and the order that puts each block's axes after the image's."""
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"the mode {mode!r} is not supported")
    if mode == "DCR":
        return [size, size, channels], [0, 3, 4, 1, 5, 2]
    return [channels, size, size], [0, 1, 4, 2, 5, 3]


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    images, channels, height, width = x.shape
    parts, order = _blocks(mode, channels // blocksize**2, blocksize)
    spread = x.reshape([images, *parts, height, width]).permute(order)
    return spread.reshape([images, -1, height * blocksize, width * blocksize])


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    images, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    _, order = _blocks(mode, channels, blocksize)
    spread = x.reshape([images, channels, rows, blocksize, columns, blocksize])
    return spread.permute(np.argsort(order).tolist()).reshape([images, -1, rows, columns])


def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = indexing.positions(x.shape[-2:])
    compare = el.greater_equal if upper else el.less_equal
    return el.where(compare(columns - rows, k.reshape([]) if k else 0), x, 0)


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = integer(depth, "depth"), indices.axis(axis, 1)
    places = shapes.along(iota(count), axis, indices.rank + 1)
    given = shapes.unsqueeze(indices.astype("int64"), [axis])
    is_on = el.either(el.equal(given, places), el.equal(given, places - count))
    return el.where(is_on, shapes.select(values, 0, 1), shapes.select(values, 0, 0))


def _columns(indices: Tensor) -> list[Tensor]:
    return [shapes.select(indices, -1, i) for i in range(indices.shape[-1])]


def _gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = indexing.positions(indices.shape[:-1])[:batch_dims]
    return indexing.gather(*indexable(data, [*batch, *_columns(indices)]))


def _gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.gather(*indexable(data, indexing.along_axis(data, indices, axis)))


def _scatter(
    data: Tensor, coordinates: Sequence[Tensor], updates: Tensor, reduction: str
) -> Tensor:
    whole, coordinates = indexable(data, coordinates)
    whole, how = whole.relabelled(None), {"none": "update", "mean": "add"}.get(reduction, reduction)
    result = indexing.scatter(whole, coordinates, updates, how)
    if reduction == "mean":
        counts = indexing.scatter(
            data.like(1).broadcast(data.shape), coordinates, data.like(1), how
        )
        result = result / counts if data.is_float else el.floor_divide(result, counts)
    return result.relabelled(data.live)


def _scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    indices, updates = matched([indices, updates])
    return _scatter(data, _columns(indices), updates, reduction)


def _scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices, updates = matched([indices, updates])
    return _scatter(data, indexing.along_axis(data, indices, axis), updates, reduction)


def _tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = cache.axis(axis)
    *outer, places = indexing.positions(update.shape[: axis + 1])
    places = places + shapes.along(starts, 0, axis + 1) if starts else places
    if mode == "circular":
        places = el.remainder(places, cache.shape[axis])
    return indexing.scatter(cache, [*outer, places], update)


def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    coordinates, ends = indexing.positions(x.shape[:2]), shapes.along(lengths, batch_axis, 2)
    time = coordinates[time_axis]
    coordinates[time_axis] = el.where(el.less(time, ends), ends - time - 1, time)
    return indexing.gather(x, coordinates)


def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> Sequence[Tensor]:
    is_training = training_mode is not None and known(training_mode, "training_mode").any()
    if is_training and (ratio is None or known(ratio, "ratio").any()):
        raise ValueError("it drops elements at random; export the model in eval mode")
    return x, Tensor(True).broadcast(x.shape).relabelled(x.live)


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "EyeLike": _eye_like,
    "Identity": lambda x: (x,),
    "Dropout": _dropout,
    "Unsqueeze": lambda x, axes: shapes.unsqueeze(x, integers(axes, "axes")),
    "Transpose": lambda x, *, perm=(): x.permute(perm or range(x.rank)[::-1]),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Trilu": _trilu,
    "OneHot": _one_hot,
    "Gather": lambda x, indices, *, axis=0: indexing.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "ReverseSequence": _reverse_sequence,
}
