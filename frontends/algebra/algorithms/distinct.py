"""The distinct entries of an axis, found by sorting."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.algorithms.ordering import top_k
from fusetune.frontends.algebra.algorithms.scans import scan, true_positions
from fusetune.frontends.algebra.indexing import along_axis, gather, look_up
from fusetune.frontends.algebra.lengths import filled, length_of, with_length
from fusetune.frontends.algebra.shapes import concat, pad, select
from fusetune.frontends.algebra.tensor import Tensor, iota


@dataclass(frozen=True)
class Distinct:
    """The entries, where each first occurs, which one each of the given is, and their counts."""

    values: Tensor
    firsts: Tensor
    inverse: Tensor
    counts: Tensor


def _order(x: Tensor) -> Tensor:
    return top_k(x, x.shape[-1], -1, largest=False)[1]


def _runs(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each row. Return its order, where a new value starts in that, and each key's rank."""
    values, order = top_k(keys, keys.shape[1], 1, largest=False)
    differs = el.not_equal(values.slice(1, 1, None), values.slice(1, 0, -1))
    is_new = pad(differs, [(0, 0), (1, 0)], value=True)
    ranks = scan("cumsum", is_new.astype("int64"), 1) - 1
    return order, is_new, gather(ranks, along_axis(ranks, _order(order), 1))


def distinct(x: Tensor, axis: int, *, ascending: bool) -> Distinct:
    """Unless `ascending`, the entries are in the order in which they first occur."""
    axis, live = x.axis(axis), x.live
    if not x.size:
        none = Tensor(np.zeros(0, np.int64))
        return Distinct(x, none, none, none)
    if live and live.axis != axis:
        raise ValueError("it compares entries whose own length depends on the inputs' values")
    length, size, whole = length_of(x, axis), x.shape[axis], x.relabelled(None)
    places, keys = iota(size), filled(x, 0).move(axis, -1).reshape([-1, size])
    keys = keys.astype("int32") if keys.dtype == "bool" else keys
    if live:
        keys = concat(
            [el.greater_equal(places, length).astype(keys.dtype).reshape([1, -1]), keys], 0
        )
    # The ranks of two neighbouring keys make one key that orders as the pair does.
    while keys.shape[0] > 1:
        ranks = pad(_runs(keys)[2], [(0, keys.shape[0] % 2), (0, 0)])
        keys = ranks.slice(0, 0, None, 2) * size + ranks.slice(0, 1, None, 2)
    order, is_new, inverse = (select(each, 0, 0) for each in _runs(keys))
    starts = true_positions(el.both(is_new, el.less(places, length)))
    ends = el.minimum(pad(filled(starts, size), [(-1, 1)], value=size), length)
    firsts, counts = look_up(order, starts, 0, "clip"), ends - starts
    if not ascending:
        by_first = _order(firsts)
        firsts, counts = (
            look_up(v.relabelled(None), by_first, 0, "clip") for v in (firsts, counts)
        )
        inverse = look_up(_order(by_first).relabelled(None), inverse, 0, "clip")
    inverse = with_length(inverse, 0, length)
    return Distinct(look_up(whole, firsts, axis, "clip"), firsts, inverse, counts)
