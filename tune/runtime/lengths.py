"""Cuts the outputs whose lengths depend on the inputs' values down to those lengths."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import tvm_ffi

from fusetune.core.signature import TensorSpec
from fusetune.runtime.library import runtime_function


def trimmed(specs: Sequence[TensorSpec], results: Sequence[Any]) -> list[Any]:
    """`results` may end in the lengths, which are on the host. The outputs are not copied."""
    outputs = list(results[: len(specs)])
    lengths = iter(results[-1].tolist() if len(results) > len(specs) else ())
    for position, (spec, whole) in enumerate(zip(specs, outputs, strict=True)):
        if (axis := spec.length_axis) is None:
            continue
        shape = (*spec.shape[:axis], next(lengths), *spec.shape[axis + 1 :])
        if isinstance(whole, tvm_ffi.Tensor):
            view = runtime_function("runtime.TVMTensorCreateView")
            outputs[position] = view(whole, tvm_ffi.Shape(shape), whole.dtype, 0)
        else:
            outputs[position] = whole.reshape(-1)[: prod(shape)].reshape(shape)
    return outputs
