"""Factors and solves batches of matrices. One thread takes each matrix.

All of it is in float64, and serves the small matrices of geometry and statistics. The conventions
are LAPACK's, so that pivots and signs agree with the frameworks'.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

from tvm import tirx

from fusetune.core.region import minimum
from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.loops import Variable, Vector, fixed
from fusetune.frontends.algebra.shapes import flip
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel, iota, zeros
from fusetune.operators.shapes import broadcast_shapes
from fusetune.tir.statements import Expr, integer, serial, when, while_

_MOST_SWEEPS = 40


class _Matrix:
    """The `number`th of the matrices in a vector."""

    def __init__(self, vector: Vector, number: Expr, rows: int, columns: int) -> None:
        self._vector, self._start = vector, fixed(number * (rows * columns))
        self.rows, self.columns = rows, columns

    def __getitem__(self, at: tuple[Expr, Expr]) -> Expr:
        return self._vector[self._start + at[0] * self.columns + at[1]]

    def __setitem__(self, at: tuple[Expr, Expr], value: Expr) -> None:
        self._vector[self._start + at[0] * self.columns + at[1]] = value

    def load(self, source: _Matrix) -> None:
        """Copy `source` to the top left, and make the rest zero."""
        with serial(self.rows) as i, serial(self.columns) as j:
            self[i, j] = 0
        with serial(source.rows) as i, serial(source.columns) as j:
            self[i, j] = source[i, j]


@contextmanager
def _between(start: Expr, stop: int) -> Iterator[Expr]:
    with serial(fixed(tirx.max(integer(stop) - start, integer(0)))) as step:
        yield start + step


def _dot(start: Expr, stop: int, term: Callable[[Expr], Expr]) -> Expr:
    total = Variable(0, "float64")
    with _between(start, stop) as i:
        total.value += term(i)
    return total.value


def _lu(given: _Matrix, a: _Matrix) -> None:
    """A last row holds the pivots."""
    a.load(given)
    with serial(minimum(given.rows, given.columns)) as k:
        pivot = Variable(k)
        with _between(k + 1, given.rows) as i:
            is_larger = tirx.abs(a[i, k]) > tirx.abs(a[pivot.value, k])
            pivot.value = tirx.Select(is_larger, i, pivot.value)
        a[given.rows, k] = pivot.value
        with serial(a.columns) as j:
            a[k, j], a[pivot.value, j] = fixed(a[pivot.value, j]), fixed(a[k, j])
        with when(tirx.Not(tirx.abs(a[k, k]) <= 0)), _between(k + 1, given.rows) as i:
            a[i, k] /= a[k, k]
            with _between(k + 1, a.columns) as j:
                a[i, j] -= a[i, k] * a[k, j]


def _permutation(pivots: _Matrix, order: _Matrix) -> None:
    with serial(order.columns) as i:
        order[0, i] = i
    with serial(minimum(pivots.columns, order.columns)) as k:
        is_inside = tirx.And(pivots[0, k] >= 0, pivots[0, k] < order.columns)
        other = fixed(tirx.Select(is_inside, pivots[0, k].astype("int64"), k))
        order[0, k], order[0, other] = fixed(order[0, other]), fixed(order[0, k])


def _cholesky(given: _Matrix, a: _Matrix) -> None:
    """Column by column. It stops at a pivot that is not positive, and leaves that in its place."""
    with serial(a.rows) as i, serial(a.rows) as j:
        a[i, j] = tirx.Select(j <= i, given[i, j], tirx.const(0, "float64"))
    failures = Variable(0)
    with serial(a.rows) as j, _between(j, a.rows) as i, when(failures.value < 1):
        with serial(j) as k:
            a[i, j] -= a[i, k] * a[j, k]
        pivot = fixed(a[j, j])
        root = tirx.Select(pivot > 0, tirx.sqrt(pivot), pivot)
        a[i, j] = tirx.Select(i > j, a[i, j] / pivot, root)
        failures.value += tirx.Not(pivot > 0).astype("int64")


def _substitute(a: _Matrix, b: _Matrix, x: _Matrix) -> None:
    """Each row of `b` is a right-hand side."""
    with serial(b.rows) as side, serial(a.rows) as i:
        rest = Variable(b[side, i], "float64")
        with serial(i) as k:
            rest.value -= a[i, k] * x[side, k]
        x[side, i] = rest.value / a[i, i]


def _reflect(vectors: _Matrix, k: Expr, scale: Expr, x: _Matrix, column: Expr, rows: int) -> None:
    """Reflect a column of `x` by the vector that is 1 at row k, and then column k of `vectors`."""
    rest = _dot(k + 1, rows, lambda i: vectors[i, k] * x[i, column])
    amount = fixed(scale * (x[k, column] + rest))
    x[k, column] -= amount
    with _between(k + 1, rows) as i:
        x[i, column] -= amount * vectors[i, k]


def _qr(given: _Matrix, a: _Matrix) -> None:
    """A last row holds the scales."""
    a.load(given)
    with serial(minimum(given.rows, given.columns)) as k:
        head, below = fixed(a[k, k]), _dot(k + 1, given.rows, lambda i: a[i, k] * a[i, k])
        with when(tirx.Not(below <= 0)):
            length = fixed(tirx.sqrt(head * head + below))
            a[k, k] = tirx.Select(head < 0, length, -length)
            a[given.rows, k] = (a[k, k] - head) / a[k, k]
            with _between(k + 1, given.rows) as i:
                a[i, k] /= head - a[k, k]
            with _between(k + 1, a.columns) as j:
                _reflect(a, k, a[given.rows, k], a, j, given.rows)


def _reflections(
    is_reversed: bool, vectors: _Matrix, scales: _Matrix, b: _Matrix, x: _Matrix
) -> None:
    x.load(b)
    with serial(scales.columns) as step, serial(x.columns) as j:
        k = scales.columns - 1 - step if is_reversed else step
        _reflect(vectors, k, scales[0, k], x, j, x.rows)


def _jacobi(given: _Matrix, a: _Matrix) -> None:
    """Rotate pairs of rows until all are orthogonal. Columns to the right gather the rotations."""
    a.load(given)
    with serial(a.rows) as i:
        a[i, given.columns + i] = 1

    def product(p: Expr, q: Expr) -> Expr:
        return _dot(integer(0), given.columns, lambda j: a[p, j] * a[q, j])

    sweeps, rotations = Variable(0), Variable(1)
    with while_(tirx.And(sweeps.value < _MOST_SWEEPS, rotations.value > 0)):
        sweeps.value, rotations.value = sweeps.value + 1, 0
        with serial(a.rows) as p, _between(p + 1, a.rows) as q:
            pp, qq, pq = product(p, p), product(q, q), product(p, q)
            with when(tirx.abs(pq) > 1e-15 * tirx.sqrt(pp) * tirx.sqrt(qq)):
                rotations.value += 1
                ratio = fixed((qq - pp) / (2 * pq))
                root = tirx.sqrt(1 + ratio * ratio)
                tangent = fixed(1 / (ratio + tirx.Select(ratio < 0, -root, root)))
                cosine = fixed(1 / tirx.sqrt(1 + tangent * tangent))
                with serial(a.columns) as j:
                    u, v = fixed(a[p, j]), fixed(a[q, j])
                    a[p, j], a[q, j] = cosine * (u - tangent * v), cosine * (v + tangent * u)


_ROUTINES: dict[str, Callable[..., None]] = {
    "lu": _lu,
    "permutation": _permutation,
    "cholesky": _cholesky,
    "substitute": _substitute,
    "qr": _qr,
    "apply_q": partial(_reflections, True),
    "apply_q_transposed": partial(_reflections, False),
    "jacobi": _jacobi,
}


def _kernel(*operands: Any, routine: str, count: int, shapes: Sequence[Sequence[int]]) -> Any:
    def write(*vectors: Vector) -> None:
        with loops.parallel(count) as number:
            pairs = zip(vectors, shapes, strict=True)
            _ROUTINES[routine](*(_Matrix(vector, number, *shape) for vector, shape in pairs))

    return loops.by_statements(write, operands, [(count * prod(shapes[-1]), "float64")])


def _run(routine: str, operands: Sequence[Tensor], rows: int, columns: int) -> Tensor:
    """Make a matrix of `rows` and `columns` from each of the operands', whose batches broadcast."""
    batch = broadcast_shapes(*(each.shape[:-2] for each in operands))
    if not all(each.size for each in operands):
        return zeros((*batch, rows, columns), "float64")
    spread = [each.astype("float64").broadcast((*batch, *each.shape[-2:])) for each in operands]
    shapes = [*(each.shape[-2:] for each in operands), (rows, columns)]
    flat = (each.reshape([-1]) for each in spread)
    result = emit_kernel(
        "matrices", _kernel, *flat, routine=routine, count=prod(batch), shapes=shapes
    )
    return result.reshape([*batch, rows, columns])


def _as_row(x: Tensor) -> Tensor:
    return x.reshape([*x.shape[:-1], 1, x.shape[-1]])


def _with_a_last_row(routine: str, a: Tensor) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = a.shape
    both, count = _run(routine, [a], rows + 1, columns), minimum(rows, columns)
    last = both.slice(-2, rows, None).slice(-1, 0, count)
    return both.slice(-2, 0, rows), last.reshape([*batch, count])


def lu_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return L and U in one matrix, and the row, from 0, that each step exchanged with its own."""
    factors, pivots = _with_a_last_row("lu", a)
    return factors, pivots.astype("int32")


def row_order(pivots: Tensor, rows: int) -> Tensor:
    """Return where each row of L U was in the matrix that was factored."""
    shape = (*pivots.shape[:-1], rows)
    if not pivots.size:
        return iota(rows).broadcast(shape)
    order = _run("permutation", [_as_row(pivots)], 1, rows).reshape(shape).astype("int64")
    order.below = rows
    return order


def cholesky(a: Tensor) -> Tensor:
    """Read the lower triangle. Unless it is positive definite, the result has a diagonal that is
    not all positive.
    """
    return _run("cholesky", [a], *a.shape[-2:])


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool) -> Tensor:
    """Return x such that a x = b, reading only that triangle of `a`."""
    if upper:
        return flip(solve_triangular(flip(a, [-2, -1]), flip(b, [-2]), upper=False), [-2])
    return _run("substitute", [a, b.move(-1, -2)], b.shape[-1], b.shape[-2]).move(-1, -2)


def qr_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return R with Householder's vectors below its diagonal, and the scale of each."""
    return _with_a_last_row("qr", a)


def times_q(vectors: Tensor, scales: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    """Multiply `b` from the left by the Q that `qr_factor` describes."""
    if not scales.size:
        return b.astype("float64").broadcast((*scales.shape[:-1], *b.shape[-2:]))
    routine = "apply_q_transposed" if transposed else "apply_q"
    return _run(routine, [vectors, _as_row(scales), b], *b.shape[-2:])


def orthogonal_rows(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return R a and the rotation R that makes its rows orthogonal.

    Where `a` has no more rows than columns, their lengths are its singular values.
    """
    rows, columns = a.shape[-2:]
    both = _run("jacobi", [a], rows, columns + rows)
    return both.slice(-1, 0, columns), both.slice(-1, columns, None)
