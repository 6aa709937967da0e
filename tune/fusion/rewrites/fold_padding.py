"""Folds an explicit border of zeros into the padding of the convolution that reads it."""

from __future__ import annotations

from tvm import relax

from fusetune.fusion.ir.anchors import recognize
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators.calls import Expr, Var, op_name
from fusetune.tir.sizes import has_known_shape


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    pad: Expr = rewriter.producer(call.args[0]) if op_name(call) and call.args else None
    order = None
    if op_name(pad) == "permute_dims" and pad.attrs.axes is not None:
        order, pad = list(map(int, pad.attrs.axes)), rewriter.producer(pad.args[0])
    if op_name(pad) != "pad" or not has_known_shape(var.ty):
        return None
    anchor, ops = recognize(rewriter.original, call), ["pad", *rewriter.original.sources[var]]
    if anchor is None or not anchor.family.takes_images:
        return None
    widths = [int(each) for each in pad.attrs.pad_width]
    widths = [widths[2 * axis + side] for axis in order for side in (0, 1)] if order else widths
    is_zeros = pad.attrs.pad_mode == "constant" and float(pad.attrs.pad_value) == 0
    if not anchor.family.is_product:
        reason = Cause.POOL_PADDING(
            "a pool's own padding is left out of its maximum or its count, and a pad's is not"
        )
    elif not is_zeros or any(widths[:4]) or min(widths) < 0:
        reason = Cause.CONV_PADDING("a convolution pads only its spatial axes, and only with zeros")
    else:
        # A pad lists both sides of each axis, and a convolution all that come before first.
        attrs, added = call.attrs, widths[4::2] + widths[5::2]
        padding = [int(own) + more for own, more in zip(attrs.padding, added, strict=True)]
        convolve = getattr(relax.op.nn, str(op_name(call)))
        geometry = attrs.strides, padding, attrs.dilation, attrs.groups
        image = pad.args[0]
        if order:
            image = rewriter.emit(relax.op.permute_dims(image, order), ["permute_dims"])
        return rewriter.emit(convolve(image, call.args[1], *geometry), ops)
    rewriter.refuse("padding", ops, reason)
    return None
