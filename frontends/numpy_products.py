"""Matmuls and convolutions by NumPy's BLAS, for references. As plain loops they take minutes."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relax

from fusetune.core.arrays import Array

_MATMUL, _CONVOLUTION = "fusetune.reference_matmul", "fusetune.reference_convolution"
_CONVOLUTIONS = ("relax.nn.conv1d", "relax.nn.conv2d", "relax.nn.conv3d")
_MOST_PATCH_ELEMENTS = 1 << 22


def _matmul(a: Any, b: Any, result: Any) -> None:
    with np.errstate(all="ignore"):
        result.copyfrom(np.asarray(np.matmul(np.from_dlpack(a), np.from_dlpack(b))))


def _convolution(x: Any, weights: Any, geometry: str, result: Any) -> None:
    with np.errstate(all="ignore"):
        result.copyfrom(
            _convolve(np.from_dlpack(x), np.from_dlpack(weights), **json.loads(geometry))
        )


def _convolve(
    x: Array,
    weights: Array,
    strides: list[int],
    dilation: list[int],
    padding: list[int],
    groups: int,
) -> Array:
    """Multiply each group's weights by its patches, a band of an image's first axis at a time."""
    rank, taps = len(strides), weights.shape[2:]
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding[:rank], padding[rank:], strict=True)])
    spans = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    windows: Any = sliding_window_view(x, spans, tuple(range(2, 2 + rank)))
    # [image, channel, position..., tap...]
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilation)))]
    result = np.empty((len(x), len(weights), *windows.shape[2 : 2 + rank]), x.dtype)
    matrices = weights.reshape(groups, len(weights) // groups, -1)
    band = max(1, _MOST_PATCH_ELEMENTS // windows[0, :, 0].size)
    for image, start in ((i, s) for i in range(len(x)) for s in range(0, result.shape[2], band)):
        part = windows[image, :, start : start + band]
        patches = np.moveaxis(part, range(-rank, 0), range(1, 1 + rank))
        target = result[image, :, start : start + band]
        products = matrices @ patches.reshape(groups, matrices.shape[2], -1)
        target[...] = products.reshape(target.shape)
    return result


@relax.expr_functor.mutator
class _ByNumpy(relax.PyExprMutator):  # type: ignore[misc]
    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        op, attrs = getattr(call.op, "name", ""), call.attrs
        if op not in ("relax.matmul", *_CONVOLUTIONS):
            return call
        if {str(each.ty.dtype) for each in (call, *call.args)} not in ({"float32"}, {"float64"}):
            return call
        if op == "relax.matmul":
            return relax.call_dps_packed(_MATMUL, list(call.args), call.ty)
        layouts = attrs.data_layout, attrs.out_layout, attrs.kernel_layout
        spatial = "DHW"[-len(attrs.strides) :]
        if list(layouts) != [f"NC{spatial}", f"NC{spatial}", f"OI{spatial}"]:
            return call
        names = "strides", "dilation", "padding"
        geometry = {name: list(map(int, getattr(attrs, name))) for name in names}
        text = json.dumps(geometry | {"groups": int(attrs.groups)})
        return relax.call_dps_packed(_CONVOLUTION, [*call.args, tvm.ir.StringImm(text)], call.ty)


def with_numpy_products(module: tvm.IRModule) -> tvm.IRModule:
    """Return a module whose `main` calls NumPy for them."""
    tvm.register_global_func(_MATMUL, _matmul, override=True)
    tvm.register_global_func(_CONVOLUTION, _convolution, override=True)
    module = module.clone()
    module["main"] = _ByNumpy(module).visit_expr(module["main"])
    return module
