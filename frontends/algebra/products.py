"""Matrix products, and contractions as matrix products."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from math import prod

import numpy as np
from tvm import relax

from fusetune.core.region import are_fixed
from fusetune.frontends.algebra.indexing import take
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.tensor import (
    Tensor,
    emit,
    iota,
    layer_result,
    tabled,
    tables_of,
)

Labels = Sequence[Hashable]
Labelled = tuple[Tensor, Labels]
"""A tensor, and a label for each of its axes."""


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(2, b.rank)] or a.dtype != b.dtype:
        raise ValueError(
            f"{a.dtype}{list(a.shape)} cannot be multiplied by {b.dtype}{list(b.shape)}"
        )
    result = emit(relax.op.matmul(a.expr, b.expr))
    left, right = tables_of([a], [-1]), tables_of([b], [-min(2, b.rank)])
    if left and right and are_fixed(a.shape[-1]):
        return tabled(np.asarray(np.matmul(*left, *right)), result.shape, [a, b])
    return layer_result(result, b, b.rank - 1) if b.rank > 1 and prod(b.shape[:-2]) == 1 else result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = matmul(x, weight.move(0, -1))
    return product if bias is None else product + bias


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def arranged(x: Labelled, *groups: Labels) -> Tensor:
    """Return a tensor with one axis for each group of labels. A missing label has size 1."""
    tensor, labels = x
    own = [[labels.index(each) for each in group if each in labels] for group in groups]
    ordered = tensor.permute([axis for group in own for axis in group])
    return ordered.reshape([prod(tensor.shape[axis] for axis in group) for group in own])


def _summed(x: Labelled, needed: Collection[Hashable]) -> Labelled:
    tensor, labels = x
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return reduce("sum", tensor, axes, False), [each for each in labels if each in needed]


def contract(left: Labelled, right: Labelled, kept: Collection[Hashable]) -> Labelled:
    """Multiply, and sum over each label that is not `kept`."""
    left, right = _summed(left, {*kept, *right[1]}), _summed(right, {*kept, *left[1]})
    sizes = {
        label: n for x, labels in (left, right) for label, n in zip(labels, x.shape, strict=True)
    }
    shared = [each for each in left[1] if each in right[1]]
    batch, depth = [e for e in shared if e in kept], [e for e in shared if e not in kept]
    rows, columns = ([e for e in labels if e not in shared] for _, labels in (left, right))
    outer = [batch] if batch else []
    a, b = arranged(left, *outer, rows, depth), arranged(right, *outer, depth, columns)
    labels = [*batch, *rows, *columns]
    return (matmul(a, b) if depth else a * b).reshape([sizes[each] for each in labels]), labels


def _distinct(x: Tensor, labels: list[str]) -> Labelled:
    """Take the diagonal of each repeated label, and drop the axes that broadcast."""
    while repeated := [each for each in labels if labels.count(each) > 1]:
        first, second = [i for i, each in enumerate(labels) if each == repeated[0]][:2]
        others, length = [i for i in range(x.rank) if i not in (first, second)], x.shape[first]
        if x.shape[second] != length:
            raise ValueError(f"the axes named {repeated[0]!r} differ in size")
        merged = arranged((x, range(x.rank)), [first, second], *([i] for i in others))
        x = take(merged, iota(length) * (length + 1), 0)
        labels = [labels[i] for i in (first, *others)]
    long = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    return x.reshape([size for size in x.shape if size != 1]), long


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def spelled(term: str, rank: int) -> list[str]:
        before, dots, after = term.partition("...")
        count = rank - len(before) - len(after)
        if count < 0 or (count and not dots):
            raise ValueError(f"{term!r} of {equation!r} does not fit a tensor with {rank} axes")
        return [*before, *(f".{i}" for i in reversed(range(count))), *after]

    terms = [spelled(t, x.rank) for t, x in zip(given.split(","), operands, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    dotted = len({label for term in terms for label in term if label[0] == "."})
    result = spelled(wanted, len(wanted) + (dotted - 3) * ("..." in wanted))
    first, *rest = map(_distinct, operands, terms)
    while rest:
        second = rest.pop(0)
        first = contract(first, second, {*result, *(e for _, labels in rest for e in labels)})
    return arranged(_summed(first, result), *([label] for label in result))
