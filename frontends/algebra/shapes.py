"""Operators that join, split, repeat and pad."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from tvm import relax

from fusetune.core.region import are_equal, are_fixed, is_within, maximum
from fusetune.frontends.algebra.borders import bordered
from fusetune.frontends.algebra.indexing import take
from fusetune.frontends.algebra.literals import literals_of
from fusetune.frontends.algebra.tensor import (
    Number,
    Tensor,
    arrays_of,
    check_shape,
    derived,
    emit,
    tabled,
    tables_of,
)


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    added, sizes = {x.axis(axis, len(axes)) for axis in axes}, iter(x.shape)
    if len(added) < len(axes):
        raise ValueError(f"the axes {list(axes)} repeat")
    return x.reshape([1 if axis in added else next(sizes) for axis in range(x.rank + len(axes))])


def squeeze(x: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    dropped = (
        {i for i, n in enumerate(x.shape) if are_equal(n, 1)}
        if axes is None
        else {*map(x.axis, axes)}
    )
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"the axes {sorted(dropped)} of the shape {x.shape} are not all of size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Lay a vector along one axis, for broadcasting."""
    return values.reshape([values.size, *[1] * (rank - 1 - axis % rank)])


def flip(x: Tensor, axes: Iterable[int]) -> Tensor:
    for axis in axes:
        x = x.slice(axis, None, None, -1)
    return x


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    if not pieces:
        raise ValueError("it has nothing to join")
    pieces = [each for each in pieces if each.size] or pieces
    first, axis = pieces[0], pieces[0].axis(axis)
    if len({(p.dtype, p.rank, p.shape[:axis], p.shape[axis + 1 :]) for p in pieces}) > 1:
        forms = ", ".join(dict.fromkeys(f"{each.dtype}{list(each.shape)}" for each in pieces))
        raise ValueError(f"{forms} cannot be joined along axis {axis}")
    check_shape([sum(each.size for each in pieces)])
    if len(pieces) == 1:
        return first
    if arrays := arrays_of(pieces):
        return derived(np.concatenate(arrays, axis), pieces)
    lengths = [each.shape[axis] for each in pieces]
    if (
        first.size
        and are_fixed(*lengths[:-1])
        and (tables := tables_of(pieces, [axis - first.rank]))
    ):
        room = np.broadcast_shapes(*(each.take([0], axis).shape for each in tables))
        spread = [
            np.broadcast_to(t, (*room[:axis], t.shape[axis], *room[axis + 1 :])) for t in tables
        ]
        shape = *first.shape[:axis], sum(lengths), *first.shape[axis + 1 :]
        return tabled(np.concatenate(spread, axis), shape, pieces)
    return emit(relax.op.concat([each.expr for each in pieces], axis))


def stack(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(each, [axis]) for each in pieces], axis)


def split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    if not is_within(sum(sizes) - (length := x.shape[x.axis(axis)]), 0, 1) or any(
        n < 0 for n in sizes
    ):
        raise ValueError(f"an axis of {length} cannot be split into {list(sizes)}")
    return [x.slice(axis, *bounds) for bounds in pairwise([0, *accumulate(sizes)])]


def chunks(x: Tensor, size: int, axis: int) -> list[Tensor]:
    """The last piece may be shorter."""
    count = (x.shape[x.axis(axis)] + size - 1) // size
    return [x.slice(axis, i * size, (i + 1) * size) for i in range(count)]


def select(x: Tensor, axis: int, index: int) -> Tensor:
    return take(x, Tensor(index), axis)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    """Repeat the whole of each axis."""
    x = x.reshape([*[1] * (len(repeats) - x.rank), *x.shape])
    pairs = list(zip([*[1] * (x.rank - len(repeats)), *repeats], x.shape, strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    return spread.broadcast([n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])


def repeat(x: Tensor, count: int, axis: int) -> Tensor:
    """Repeat each element of one axis."""
    axis = x.axis(axis)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if count == 1:
        return x
    spread = unsqueeze(x, [axis + 1]).broadcast((*before, size, count, *after))
    return spread.reshape((*before, size * count, *after))


def pad(
    x: Tensor, widths: Sequence[Sequence[int]], mode: str = "constant", value: Tensor | Number = 0
) -> Tensor:
    """`widths` has (before, after) for each axis. A negative one crops. The modes are NumPy's."""
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ValueError(f"the padding mode {mode!r} is not supported")
    if len(widths) != x.rank:
        raise ValueError(f"it has {len(widths)} pairs of widths for {x.rank} axes")
    check_shape([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    # Padding comes first, since a reflection may read what is then cropped from the other side.
    grown = [(maximum(a, 0), maximum(b, 0)) for a, b in widths]
    padded = _grow(x, grown, mode, x.like(value))
    for axis, ((before, after), (front, back)) in enumerate(zip(widths, grown, strict=True)):
        if (before, after) != (front, back):
            padded = padded.slice(axis, front - before, padded.shape[axis] + after - back)
    return padded


def _grow(x: Tensor, widths: Sequence[tuple[int, int]], mode: str, value: Tensor) -> Tensor:
    value, flat = value.astype(x.dtype).reshape([]), [n for pair in widths for n in pair]
    is_plain = mode == "constant" and x.dtype == "float32" and x.array is None and are_fixed(*flat)
    if is_plain and any(flat) and (fill := literals_of([value])) and np.isfinite(fill[0]):
        return emit(relax.op.nn.pad(x.expr, flat, "constant", *fill))
    for axis, pair in enumerate(widths):
        if any(pair) and x.size and not are_fixed(*pair, *[x.shape[axis]] * (mode != "constant")):
            x = bordered(x, axis, *pair, mode, value)
        elif any(pair) and mode == "constant":
            borders = [value.broadcast((*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in pair]
            x = concat([borders[0], x, borders[1]], axis)
        elif any(pair):
            sources = np.pad(np.arange(x.shape[axis]), pair, mode)  # type: ignore[call-overload]
            x = take(x, Tensor(sources), axis)
    return x
