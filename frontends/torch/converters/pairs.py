"""ATen's operators on complex tensors, each of which is held as a pair of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import shapes
from fusetune.frontends.algebra.algorithms.fourier import dft
from fusetune.frontends.algebra.converters import Converter, convert
from fusetune.frontends.algebra.products import matmul, scaled
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.torch.converters import arithmetic, indexes, layout
from fusetune.frontends.torch.converters.node import (
    Complex,
    Node,
    as_tensor,
    computed_in,
    dtype_name,
)

_REAL = arithmetic.CONVERTERS | indexes.CONVERTERS | layout.CONVERTERS
_cos, _sin = el.FUNCTIONS["cos"], el.FUNCTIONS["sin"]


def _parts(value: Any, dtype: str) -> tuple[Tensor, Tensor | None]:
    """A real value has no imaginary part, which saves half of a product."""
    if isinstance(value, Complex | complex):
        return as_tensor(value.real, dtype), as_tensor(value.imag, dtype)
    return as_tensor(value, dtype), None


def _complex(value: Any, dtype: str) -> Complex:
    real, imag = _parts(value, dtype)
    return Complex(real, imag or real.like(0).broadcast(real.shape))


def _by_parts(
    name: str, values: Sequence[int], *operands: Any, node: Node, **attributes: Any
) -> Any:
    """Apply a linear operator to each part. `values` are the positions of operands with parts."""

    def part(which: str, value: Any) -> Any:
        if isinstance(value, Tensor | Complex):
            return getattr(_complex(value, node.dtype), which)
        return getattr(value, which)

    def converted(which: str) -> Any:
        own = [
            map_aggregate(each, partial(part, which)) if position in values else each
            for position, each in enumerate(operands)
        ]
        return convert(_REAL[name], own, attributes, node)

    if any(isinstance(each, complex) for each in attributes.values()):
        raise ValueError("a complex factor as an option is not supported; multiply by it first")
    real, imag = converted("real"), converted("imag")
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


def _product(times: Callable[[Tensor, Tensor], Tensor], x: Any, y: Any, *, node: Node) -> Complex:
    (a, b), (c, d) = _parts(x, node.dtype), _parts(y, node.dtype)
    if b and d:
        return Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))
    return Complex(times(a, c), times(b, c) if b else times(a, d or c.like(0)))


_multiply = partial(_product, Tensor.__mul__)


def _linear(x: Complex, weight: Complex, bias: Complex | None = None, *, node: Node) -> Complex:
    turned = Complex(weight.real.move(0, -1), weight.imag.move(0, -1))
    z = _product(matmul, x, turned, node=node)
    return Complex(z.real + bias.real, z.imag + bias.imag) if bias else z


def _magnitude(z: Complex) -> Tensor:
    return el.hypot(z.real, z.imag)


def _angle(z: Complex) -> Tensor:
    return el.atan2(z.imag, z.real)


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * _cos(angle), size * _sin(angle))


def _conjugate(z: Complex) -> Complex:
    return Complex(z.real, z.imag * -1)


def _divide(x: Any, y: Any, *, node: Node) -> Complex:
    """The divisor is made a unit first, so that no square can overflow."""
    size, imag = _parts(y, node.dtype)
    if imag:
        real, size = size, el.hypot(size, imag)
        x = _multiply(x, Complex(real / size, -imag / size), node=node)
    z = _complex(x, node.dtype)
    return Complex(z.real / size, z.imag / size)


def _sign(z: Complex) -> Complex:
    size = _magnitude(z)
    size = el.where(el.not_equal(size, 0), size, 1)
    return Complex(z.real / size, z.imag / size)


def _exp(z: Complex) -> Complex:
    return _polar(el.exp(z.real), z.imag)


def _log(z: Complex) -> Complex:
    return Complex(el.log(_magnitude(z)), _angle(z))


def _power(x: Any, exponent: Any, *, node: Node) -> Complex:
    z = _complex(x, node.dtype)
    if exponent == 2:
        return _multiply(z, z, node=node)
    real, imag = _parts(exponent, node.dtype)
    if imag is None:
        return _polar(el.power(_magnitude(z), real), _angle(z) * real)
    return _exp(_multiply(_log(z), exponent, node=node))


def _equal(x: Any, y: Any, *, node: Node) -> Tensor:
    dtype = computed_in(torch.result_type(*node.operands))
    a, b = _complex(x, dtype), _complex(y, dtype)
    return el.both(el.equal(a.real, b.real), el.equal(a.imag, b.imag))


def _in_either(test: Callable[[Tensor], Tensor], z: Complex) -> Tensor:
    return el.either(test(z.real), test(z.imag))


def _to_copy(x: Any, *, dtype: torch.dtype | None = None, node: Node) -> Any:
    if dtype is None:
        return x
    if dtype == torch.bool:
        return _in_either(lambda part: el.not_equal(part, 0), x)
    if not dtype.is_complex:
        return el.cast(x.real, dtype_name(dtype))
    z, name = _complex(x, node.dtype), dtype_name(dtype.to_real())
    return Complex(el.cast(z.real, name), el.cast(z.imag, name))


def _copy(x: Any, src: Any, non_blocking: bool = False, *, node: Node) -> Any:
    fake = node.operands[0]
    z = _to_copy(src, dtype=fake.dtype, node=node)
    fill = partial(_REAL["full_like"], x.real if isinstance(x, Complex) else x, node=node)
    return Complex(fill(z.real), fill(z.imag)) if isinstance(z, Complex) else fill(z)


def _normalised(x: Tensor, normalization: int, count: int) -> Tensor:
    """torch's 0, 1 and 2 divide by nothing, by the root of the length and by the length."""
    return scaled(x, count ** (-normalization / 2))


def _transform(
    x: Any, dims: Sequence[int], normalization: int, forward: bool, *, node: Node
) -> Any:
    """The result's shape tells how many bins of the last of `dims` are kept."""
    real, imag = _parts(x, node.dtype)
    count = math.prod(real.shape[axis] for axis in dims)
    for axis in reversed(dims):
        real, imag = dft(real, imag, axis, inverse=not forward, kept=node.shape[axis])
    z = _complex(Complex(real, imag) if imag else real, node.dtype)
    return Complex(*(_normalised(each, normalization, count) for each in (z.real, z.imag)))


def _to_real(
    z: Complex, dims: Sequence[int], normalization: int, length: int, *, node: Node
) -> Any:
    """Each bin stands for its mirror image too, unless it is its own."""
    *others, last = dims
    z = _transform(z, others, 0, False, node=replace(node, shape=z.real.shape))
    bins = np.arange(length // 2 + 1)
    counts = shapes.along(Tensor(1 + (2 * bins % length != 0)), last, z.real.rank)
    widths = [(0, (length - bins.size) * (axis == last)) for axis in range(z.real.rank)]
    real, imag = (
        shapes.pad(each.slice(last, 0, bins.size) * counts.astype(node.dtype), widths)
        for each in (z.real, z.imag)
    )
    signal, _ = dft(real, imag, last, inverse=True, kept=length)
    return _normalised(signal, normalization, math.prod(node.shape[axis] for axis in dims))


_LINEAR_IN = {
    (0,): """alias clone detach lift_fresh_copy view.default _unsafe_view squeeze unsqueeze expand
        permute slice select split_with_sizes flip repeat cat diagonal as_strided as_strided_copy
        unfold unfold_backward im2col col2im reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d index _unsafe_index index_select
        gather embedding masked_select neg sum mean cumsum empty_like scalar_tensor
        prims::copy_strided""",
    (0, 1): "add sub slice_scatter select_scatter diagonal_scatter as_strided_scatter full_like",
    (0, 2): "index_put masked_scatter constant_pad_nd",
    (0, 3): "scatter.src scatter.value scatter_add",
    (1, 2): "where.self",
}
"""The linear operators, by the positions of the operands that they are linear in."""

CONVERTERS: dict[str, Converter] = {
    **{
        name: partial(_by_parts, name, positions)
        for positions, names in _LINEAR_IN.items()
        for name in names.split()
    },
    "sym_size": lambda z, dim: _REAL["sym_size"](z.real, dim),
    "sym_numel": lambda z: _REAL["sym_numel"](z.real),
    "view_as_complex": lambda x: Complex(shapes.select(x, -1, 0), shapes.select(x, -1, 1)),
    "view_as_real": lambda z: shapes.stack([z.real, z.imag], -1),
    "complex": lambda a, b, *, node: Complex(a.broadcast(node.shape), b.broadcast(node.shape)),
    "polar": _polar,
    "_to_copy": _to_copy,
    "copy": _copy,
    **dict.fromkeys(["_conj", "_conj_physical", "conj_physical"], _conjugate),
    "abs": _magnitude,
    "angle": _angle,
    "sgn": _sign,
    "mul": _multiply,
    **dict.fromkeys(["matmul", "mm", "bmm"], partial(_product, matmul)),
    "linear": _linear,
    "div": _divide,
    "reciprocal": partial(_divide, 1),
    "exp": _exp,
    "log": _log,
    "pow": _power,
    "sqrt": lambda z, *, node: _power(z, 0.5, node=node),
    "eq": _equal,
    "ne": lambda x, y, *, node: el.invert(_equal(x, y, node=node)),
    "isnan": partial(_in_either, el.is_nan),
    "isinf": partial(_in_either, el.is_infinite),
    "linalg_vector_norm": lambda z, *how, node: _REAL["linalg_vector_norm"](
        _magnitude(z), *how, node=node
    ),
    "_fft_c2c": _transform,
    "_fft_r2c": lambda x, dims, normalization, onesided, *, node: _transform(
        x, dims, normalization, True, node=node
    ),
    "_fft_c2r": _to_real,
}
