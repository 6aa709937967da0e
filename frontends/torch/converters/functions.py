"""ATen's special functions, and those that take a float apart."""

from __future__ import annotations

import math
from functools import partial

import torch

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.algorithms.special import NAMES, special
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.torch.converters.node import Node, dtype_name, promoting


def _polygamma(n: int, x: Tensor, *, node: Node) -> Tensor:
    if not n:
        return special("digamma", node.promoted(x))
    wide = x.astype("float64")
    factor = (-1.0) ** (n + 1) * math.factorial(n)
    return node.promoted(special("zeta", wide.like(n + 1), wide) * factor)


def _spherical_bessel_j0(x: Tensor) -> Tensor:
    ratio = el.where(el.is_infinite(x), x.like(0), el.FUNCTIONS["sin"](x) / x)
    return el.where(el.not_equal(x, 0), ratio, 1)


def _bits(x: Tensor) -> Tensor:
    return el.reinterpret(x, x.dtype.replace("float", "int"))


def _sign_bit(x: Tensor) -> Tensor:
    return el.less(_bits(x) if x.is_float else x.astype("int64"), 0)


def _copy_sign(x: Tensor, sign: Tensor) -> Tensor:
    size = el.absolute(x)
    return el.where(_sign_bit(sign), size * -1, size)


def _only_in(node: Node, *dtypes: str) -> None:
    """These look at bits, which a half computed in float32 does not have."""
    if (dtype := dtype_name(node.operands[0].dtype)) not in dtypes:
        raise ValueError(f"it is not supported for {dtype}")


def _next_after(x: Tensor, goal: Tensor, *, node: Node) -> Tensor:
    _only_in(node, "float32", "float64")
    x, goal = node.promoted(x), node.promoted(goal)
    bits, is_inward = _bits(el.absolute(x)), el.equal(el.less(goal, x), el.greater(x, 0))
    bits = el.where(el.both(is_inward, el.not_equal(x, 0)), bits - 1, bits + 1)
    moved = _copy_sign(el.reinterpret(bits, x.dtype), el.where(el.equal(x, 0), goal, x))
    is_nan = el.either(el.is_nan(x), el.is_nan(goal))
    return el.where(is_nan, x + goal, el.where(el.equal(x, goal), goal, moved))


def _split_exponent(x: Tensor, *, node: Node) -> list[Tensor]:
    """In float64, none of these is subnormal."""
    _only_in(node, "float32", "float16", "bfloat16")
    wide = x.astype("float64")
    is_ordinary = el.both(el.greater(el.absolute(x), 0), el.less(el.absolute(x), math.inf))
    exponent = el.where(is_ordinary, el.floor_divide(_bits(el.absolute(wide)), 2**52) - 1022, 0)
    return [node.promoted(wide / el.power(wide.like(2), exponent)), exponent.astype("int32")]


def _times_power_of_two(x: Tensor, exponent: Tensor, *, node: Node) -> Tensor:
    return node.promoted(x.astype("float64") * el.power(Tensor(2.0), exponent))


def _view_as(x: Tensor, dtype: torch.dtype, *, node: Node) -> Tensor:
    source = node.operands[0].dtype
    name = dtype_name(dtype)
    if dtype.itemsize != source.itemsize or "bool" in (name, x.dtype):
        raise ValueError(f"{dtype_name(source)} cannot be viewed as {name}")
    stored = x.astype(dtype_name(source))
    if name != "bfloat16":
        return el.widened(el.reinterpret(stored, name))
    return el.reinterpret(stored.astype("int32") * 2**16, "float32")


_OUTSIDE_SPECIAL = ("lgamma", "digamma", "erfc", "erfinv", "i0", "igamma", "igammac")

CONVERTERS: dict[str, Converter] = {
    **{
        name if name in _OUTSIDE_SPECIAL else f"special_{name}": promoting(
            partial(special, name), 2
        )
        for name in NAMES
    },
    **{f"special_modified_bessel_i{n}": promoting(partial(special, f"i{n}")) for n in (0, 1)},
    "special_spherical_bessel_j0": promoting(_spherical_bessel_j0),
    "polygamma": _polygamma,
    "signbit": _sign_bit,
    "copysign": promoting(_copy_sign, 2),
    "nextafter": _next_after,
    "frexp": _split_exponent,
    "ldexp": _times_power_of_two,
    "view.dtype": _view_as,
}
