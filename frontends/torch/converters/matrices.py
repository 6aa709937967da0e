"""ATen's linear algebra. It is computed in float64, and rounded at the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetune.core.region import are_fixed, maximum, minimum
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import indexing, shapes
from fusetune.frontends.algebra.algorithms import linear_systems as systems
from fusetune.frontends.algebra.algorithms.ordering import top_k
from fusetune.frontends.algebra.converters import Converter, convert
from fusetune.frontends.algebra.layers.attention import causal_mask
from fusetune.frontends.algebra.layers.strides import strided
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.tensor import Tensor, iota
from fusetune.frontends.torch.converters.node import Node

_SQUARINGS, _TERMS = 24, 6


def _in_float64(function: Converter) -> Converter:
    def converter(*operands: Any, node: Node, **attributes: Any) -> Any:
        def cast(value: Any, dtype: str) -> Any:
            if isinstance(value, list):
                return [cast(each, dtype) for each in value]
            return value.astype(dtype) if isinstance(value, Tensor) and value.is_float else value

        result = convert(function, cast(list(operands), "float64"), attributes, node)
        return cast(result, node.dtype)

    return converter


def _turned(a: Tensor, condition: bool = True) -> Tensor:
    return a.move(-1, -2) if condition else a


def _identity(rows: int, columns: int | None = None) -> Tensor:
    return el.equal(*indexing.positions([rows, rows if columns is None else columns])).astype(
        "float64"
    )


def _lower(a: Tensor, diagonal: int = 0) -> Tensor:
    return el.where(causal_mask(a.shape[-2], a.shape[-1], diagonal), a, 0)


def _upper(a: Tensor) -> Tensor:
    return _turned(_lower(_turned(a)))


def _with_unit_diagonal(a: Tensor) -> Tensor:
    return el.where(el.not_equal(*indexing.positions(a.shape[-2:])), a, 1)


def _diagonal(a: Tensor) -> Tensor:
    *batch, rows, columns = a.shape
    flat, count = a.reshape([*batch, rows * columns]), minimum(rows, columns)
    if are_fixed(columns):
        return flat.part(flat.rank - 1, 0, count, columns + 1)
    return strided(flat, -1, [count], [columns + 1])


def _info(has_failed: Tensor) -> Tensor:
    """LAPACK's report: the first step that failed, counted from 1, or else 0."""
    beyond = has_failed.shape[-1] + 1
    steps = el.where(has_failed, iota(beyond - 1, "int32") + 1, beyond)
    return el.remainder(reduce("min", steps, [-1], False), beyond)


def _check_info(info: Tensor, name: str = "", *, is_matrix: bool = True) -> tuple[()]:
    indexing.require(info, 0, 1, "the reports of a singular or indefinite matrix")
    return ()


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> list[Tensor]:
    factor = systems.cholesky(_turned(a, upper))
    info = _info(el.invert(el.greater(_diagonal(factor), 0)))
    if check_errors:
        _check_info(info)
    return [_turned(factor, upper), info]


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = _turned(factor, upper)
    half = systems.solve_triangular(lower, b, upper=False)
    return systems.solve_triangular(_turned(lower), half, upper=True)


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = _with_unit_diagonal(a) if unitriangular else a
    x = systems.solve_triangular(_turned(a, not left), _turned(b, not left), upper=upper == left)
    return _turned(x, not left)


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Tensor]:
    matrix = _turned(a, transpose)
    x = _solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unitriangular)
    return [x, a.broadcast((*x.shape[:-2], *a.shape[-2:]))]


def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> list[Tensor]:
    if not pivot:
        raise ValueError("pivot=False is not supported")
    factors, pivots = systems.lu_factor(a)
    info = _info(el.equal(_diagonal(factors), 0))
    if check_errors:
        _check_info(info)
    return [factors, pivots + 1, info]


def _permutation(pivots: Tensor, rows: int) -> Tensor:
    """Return P of A = P L U."""
    order = shapes.unsqueeze(systems.row_order(pivots - 1, rows), [-2])
    return el.equal(order, iota(rows).reshape([rows, 1])).astype("float64")


def _lu_unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> list[Tensor]:
    count, nothing = minimum(*factors.shape[-2:]), Tensor(np.zeros(0))
    lower = _with_unit_diagonal(_lower(factors.slice(-1, 0, count)))
    triangles = [lower, _upper(factors.slice(-2, 0, count))] if unpack_data else [nothing] * 2
    return [_permutation(pivots, factors.shape[-2]) if unpack_pivots else nothing, *triangles]


def _lu(a: Tensor, *, pivot: bool = True) -> Sequence[Tensor]:
    factors, pivots, *_ = _lu_factor(a, pivot=pivot)
    return _lu_unpack(factors, pivots)


def _lu_solve(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _turned(_lu_solve(factors, pivots, _turned(b), adjoint=not adjoint))
    order, unit = _permutation(pivots, factors.shape[-2]), _with_unit_diagonal(factors)
    if adjoint:
        half = systems.solve_triangular(_turned(factors), b, upper=False)
        return matmul(order, systems.solve_triangular(_turned(unit), half, upper=True))
    half = systems.solve_triangular(unit, matmul(_turned(order), b), upper=False)
    return systems.solve_triangular(factors, half, upper=True)


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> list[Tensor]:
    factors, pivots, info = _lu_factor(a, check_errors=check_errors)
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(factors, pivots, shapes.unsqueeze(b, [-1]) if is_vector else b, left=left)
    return [shapes.squeeze(x, [-1]) if is_vector else x, factors, pivots, info]


def _inverse(a: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    factors, pivots, info = _lu_factor(a, check_errors=check_errors)
    return [_lu_solve(factors, pivots, _identity(a.shape[-1])), info]


def _signed_pivots(a: Tensor) -> list[Tensor]:
    """Return numbers whose product is the determinant, and then the factors that gave them."""
    factors, pivots, _ = _lu_factor(a)
    diagonal, in_place = _diagonal(factors), iota(a.shape[-1], "int32") + 1
    return [el.where(el.equal(pivots, in_place), diagonal, -diagonal), factors, pivots]


def _determinant(a: Tensor) -> list[Tensor]:
    terms, *rest = _signed_pivots(a)
    return [reduce("prod", terms, [-1], False), *rest]


def _log_determinant(a: Tensor) -> list[Tensor]:
    terms, *rest = _signed_pivots(a)
    size = reduce("sum", el.log(el.absolute(terms)), [-1], False)
    return [reduce("prod", el.sign(terms), [-1], False), size, *rest]


def _qr(a: Tensor, mode: str = "reduced") -> list[Tensor]:
    vectors, scales = systems.qr_factor(a)
    kept = a.shape[-2] if mode == "complete" else minimum(*a.shape[-2:])
    q = systems.times_q(vectors, scales, _identity(a.shape[-2], kept))
    return [Tensor(np.zeros(0)) if mode == "r" else q, _upper(vectors.slice(-2, 0, kept))]


def _ormqr(
    vectors: Tensor, scales: Tensor, b: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    product = systems.times_q(vectors, scales, _turned(b, not left), transposed=transpose == left)
    return _turned(product, not left)


def _only_values(node: Node, vectors: Sequence[int]) -> None:
    if any(position in node.used for position in vectors):
        raise ValueError("only its values are supported, since its vectors have arbitrary signs")


def _singular_values(a: Tensor, *, largest_first: bool) -> Tensor:
    rows, _ = systems.orthogonal_rows(_turned(a, a.shape[-2] > a.shape[-1]))
    lengths = el.sqrt(reduce("sum", el.square(rows), [-1], False))
    return top_k(lengths, lengths.shape[-1], -1, largest=largest_first)[0]


def _svd(
    a: Tensor,
    full_matrices: bool = False,
    compute_uv: bool = True,
    *,
    driver: Any = None,
    node: Node,
) -> list[Tensor | None]:
    _only_values(node, [0, 2])
    return [None, _singular_values(a, largest_first=True)]


def _symmetric(a: Tensor) -> Tensor:
    return _lower(a) + _turned(_lower(a, -1))


def _eigh(a: Tensor, triangle: str = "L", compute_v: bool = True, *, node: Node) -> list[Tensor]:
    """Shifted so that none is negative, the eigenvalues are the singular values."""
    _only_values(node, [1])
    a = _symmetric(_turned(a, triangle.upper() == "U"))
    shift = el.sqrt(reduce("sum", el.square(a), [-2, -1], True))
    values = _singular_values(a + shift * _identity(a.shape[-1]), largest_first=False)
    return [values - shapes.squeeze(shift, [-1])]


def _pseudo_inverse(
    a: Tensor,
    *,
    atol: Tensor | None = None,
    rtol: Tensor | None = None,
    hermitian: bool = False,
    node: Node,
) -> Tensor:
    is_tall = a.shape[-2] > a.shape[-1]
    rows, rotation = systems.orthogonal_rows(_symmetric(a) if hermitian else _turned(a, is_tall))
    squares = reduce("sum", el.square(rows), [-1], True)
    least = (atol or Tensor(0)).astype("float64")
    usual = el.where(
        el.greater(least, 0),
        least.like(0),
        least.like(maximum(*a.shape[-2:])) * float(np.finfo(node.dtype).eps),
    )
    largest = el.sqrt(reduce("max", squares, [-2, -1], False))
    limit = el.maximum(least, (rtol or usual).astype("float64") * largest)
    is_kept = el.greater(el.sqrt(squares), shapes.unsqueeze(limit, [-2, -1]))
    return _turned(matmul(_turned(el.where(is_kept, rows / squares, 0)), rotation), is_tall)


def _exponential(a: Tensor) -> Tensor:
    """Scale, sum the series and square. Keeping exp(A) - I loses nothing to so fine a scale."""
    small = excess = a * 2.0**-_SQUARINGS
    for k in range(_TERMS, 1, -1):
        excess = small + matmul(small, excess) / k
    for _ in range(_SQUARINGS):
        excess = excess * 2 + matmul(excess, excess)
    return excess + _identity(a.shape[-1])


_FUNCTIONS: dict[str, Converter] = {
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: _cholesky(a, upper, check_errors=True)[0],
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda a, upper=False: _cholesky_solve(_identity(a.shape[-1]), a, upper),
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "linalg_lu_factor_ex": _lu_factor,
    "lu_unpack": _lu_unpack,
    "linalg_lu": _lu,
    "linalg_lu_solve": _lu_solve,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "geqrf": lambda a: list(systems.qr_factor(a)),
    "linalg_qr": _qr,
    "linalg_householder_product": lambda a, tau: systems.times_q(a, tau, _identity(*a.shape[-2:])),
    "ormqr": _ormqr,
    "_linalg_svd": _svd,
    "_linalg_eigh": _eigh,
    "linalg_pinv.atol_rtol_tensor": _pseudo_inverse,
    "linalg_matrix_exp": _exponential,
}

CONVERTERS: dict[str, Converter] = {
    **{name: _in_float64(each) for name, each in _FUNCTIONS.items()},
    "_linalg_check_errors": _check_info,
}
