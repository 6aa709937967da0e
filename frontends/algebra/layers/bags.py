"""Reduces bags of a table's rows, where the bags' edges are known only at run time."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from fusetune.core.size import gcd
from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.indexing import require_indices
from fusetune.frontends.algebra.loops import Variable, Vector, fixed
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.tir.sizes import formula
from fusetune.tir.statements import integer, serial, when

_COLUMNS_TOGETHER = 64


def _reduce_bags(*operands: Any, op: str, width: int, skipped: int) -> Any:
    """parallel for each bag, and each block of columns:
    for each index of the bag: for each column of the block: take in the table's element
    """
    size, count, edge_count = (formula(each.shape[0]) for each in operands[:3])
    block, total = gcd(width, _COLUMNS_TOGETHER), (edge_count - 1) * width

    def write(table: Vector, indices: Vector, edges: Vector, *rest: Vector) -> None:
        *weights, result = rest
        with loops.parallel(total // block) as task:
            own, taken = fixed(task * block), Variable(0)
            start, stop = (
                fixed(tirx.max(tirx.min(edges[own // width + i], integer(count)), integer(0)))
                for i in (0, 1)
            )
            with serial(block) as c:
                result[own + c] = 0
            with serial(fixed(tirx.max(stop - start, integer(0)))) as step:
                row = fixed(indices[start + step])
                with when(tirx.all(row >= 0, row < size // width, tirx.NE(row, integer(skipped)))):
                    first = fixed(row * width + own % width)
                    with serial(block) as c:
                        old, new = result[own + c], table[first + c]
                        if op == "max":
                            new = tirx.Select(tirx.Or(taken.value < 1, new > old), new, old)
                        else:
                            new = old + (new * weights[0][start + step] if weights else new)
                        result[own + c] = new
                    taken.value += 1
            if op == "mean":
                with when(taken.value > 0), serial(block) as c:
                    result[own + c] /= taken.value.astype(operands[0].dtype)

    return loops.by_statements(write, operands, [(total, str(operands[0].dtype))])


def reduce_bags(
    op: str, table: Tensor, indices: Tensor, edges: Tensor, weights: Tensor | None, skipped: int
) -> Tensor:
    """Bag i has the rows `indices[edges[i]:edges[i + 1]]`, but for the row `skipped`.

    `op` is `sum`, `mean` or `max`, and gives 0 for an empty bag. `weights` has one for each index.
    """
    shape = edges.size - 1, table.shape[1]
    if not indices.size or 0 in shape:
        return table.like(0).broadcast(shape)
    require_indices(indices, table.shape[0], from_end=False)
    operands = table, indices.astype("int64"), edges.astype("int64"), *filter(None, [weights])
    flat = (each.reshape([-1]) for each in operands)
    result = emit_kernel("bags", _reduce_bags, *flat, op=op, width=shape[1], skipped=skipped)
    return result.reshape(shape)
