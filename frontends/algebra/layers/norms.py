"""Normalisations, in the forms that have templates or fold into weights."""

from __future__ import annotations

from tvm import relax

from fusetune.core.size import exact_quotient
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.live import op_name
from fusetune.frontends.algebra.reductions import reduce, variance
from fusetune.frontends.algebra.shapes import along
from fusetune.frontends.algebra.tensor import Tensor, arrays_of, emit, emit_several, zeros
from fusetune.frontends.algebra.trace import CURRENT


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def layer_norm(
    x: Tensor, first: int, scale: Tensor | None, shift: Tensor | None, epsilon: float
) -> Tensor:
    """Normalise over the axes from `first` on."""
    axes = list(range(x.axis(first), x.rank))
    row = x.shape[axes[0] :]
    if x.dtype != "float32" or x.array is not None:
        mean, factor = statistics(x, first, epsilon)
        return _affine((x - mean) * factor, scale, shift)
    if any(each is not None and each.shape != row for each in (scale, shift)):
        return _affine(layer_norm(x, first, None, None, epsilon), scale, shift)
    scale, shift = scale or x.like(1).broadcast(row), shift or x.like(0).broadcast(row)
    return emit(relax.op.nn.layer_norm(x.expr, scale.expr, shift.expr, axes, epsilon))


def statistics(x: Tensor, first: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return a layer norm's mean, and its inverse standard deviation."""
    axes = range(x.axis(first), x.rank)
    mean = reduce("mean", x, axes, True)
    return mean, el.rsqrt(reduce("mean", el.square(x - mean), axes, True) + epsilon)


def rms_norm(x: Tensor, first: int, epsilon: float) -> Tensor:
    mean_square = reduce("mean", el.square(x), range(x.axis(first), x.rank), True)
    return x * el.rsqrt(mean_square + epsilon)


def group_norm(
    x: Tensor, groups: int, scale: Tensor | None, shift: Tensor | None, epsilon: float
) -> Tensor:
    """`scale` and `shift` are for each channel."""
    if x.rank < 2 or x.shape[1] % groups:
        raise ValueError(f"the channels of the shape {x.shape} do not form {groups} groups")
    if not x.size:
        return x
    # A group's channels keep an axis of their own, so that the result can lie channels last too.
    grouped = x.reshape([x.shape[0], groups, _channels(x) // groups, -1])
    mean, factor = statistics(grouped, 2, epsilon)
    normal = ((grouped - mean) * factor).reshape(x.shape)
    return _affine(normal, *(each and along(each, 1, x.rank) for each in (scale, shift)))


def _channels(x: Tensor) -> int:
    """Exporters spell a group norm as the instance norm of an image that was reshaped to groups."""
    call = CURRENT.get().bindings.get(x.expr) if x.array is None and x.rank == 3 else None
    if call is None or op_name(call) != "reshape" or Tensor(call.args[0]).rank < 4:
        return x.shape[1]
    images, channels, *_ = Tensor(call.args[0]).shape
    return channels if images == x.shape[0] and exact_quotient(channels, x.shape[1]) else x.shape[1]


def batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance in this batch."""
    axes = [0, *range(2, x.rank)]
    return reduce("mean", x, axes, False), variance(x, axes, False)


def batch_norm(
    x: Tensor,
    axis: int,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variances: Tensor,
    epsilon: float,
) -> Tensor:
    """Normalise by stored statistics, as in inference."""
    axis = x.axis(axis)
    scale, shift = scale or Tensor(1.0).broadcast(mean.shape), shift or zeros(mean.shape, "float64")
    weights = [each.astype(x.dtype) for each in (scale, shift, mean, variances)]
    if any(each.shape != x.shape[axis : axis + 1] for each in weights):
        raise ValueError(f"its statistics are not vectors of {x.shape[axis]} channels")
    if x.dtype == "float32" and x.array is None and arrays_of(weights):
        exprs = (each.expr for each in (x, *weights))
        return emit_several(relax.op.nn.batch_norm(*exprs, axis, epsilon, training=False))[0]
    scale, shift, mean, variances = (along(each, axis, x.rank) for each in weights)
    return (x - mean) * (el.rsqrt(variances + epsilon) * scale) + shift
