"""Checks what a caller passes against what the module was built for."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusetune.core.arrays import Array, as_stored, from_torch, stored_dtype
from fusetune.core.errors import FusetuneError
from fusetune.core.nested import Keys, leaves, spelled
from fusetune.core.signature import TensorSpec
from fusetune.formats.manifest import Variant

_DLPACK_CUDA = 2


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_a_gpu(value: Any) -> bool:
    where = getattr(value, "__dlpack_device__", None)
    return where is not None and where()[0] == _DLPACK_CUDA


def shape_of(value: Any) -> tuple[int, ...]:
    try:
        return tuple(value.shape if hasattr(value, "shape") else np.shape(value))
    except ValueError as error:
        raise FusetuneError(f"an input is not an array: {error}") from error


def are_plain_tensors(values: Sequence[Any]) -> bool:
    """Tell whether all are torch's, with their very values in the CPU's memory."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    try:
        for each in values:
            if type(each) is not kind or not (each.is_cpu and each.data_ptr()) or each.is_neg():
                return False
    except RuntimeError:
        # It has no storage.
        return False
    return bool(values)


def flattened(specs: Sequence[TensorSpec], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the tensors of `specs` in order, from arguments that hold them along their paths."""
    paths = [spec.path or (spec.name,) for spec in specs]
    names = list(dict.fromkeys(str(path[0]) for path in paths))
    given: dict[Keys, Any] = {}
    for name, value in by_name(names, args, kwargs).items():
        given |= {(name,): value} if (name,) in paths else leaves(value, (name,))
    given = {path: value for path, value in given.items() if value is not None}
    if given.keys() != set(paths):
        raise FusetuneError(
            f"got the inputs {', '.join(map(spelled, given))}, but this module takes "
            f"{', '.join(map(spelled, paths))}"
        )
    return [given[path] for path in paths]


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise FusetuneError(f"got {len(args)} inputs, but this module takes {names}")
    given = dict(zip(names, args, strict=False))
    if twice := sorted(given.keys() & kwargs.keys()):
        raise FusetuneError(f"input {twice[0]!r} was given both by position and by name")
    return given | dict(kwargs)


def check_form(spec: TensorSpec, shape: Sequence[int], dtype: Any) -> None:
    if tuple(shape) != spec.shape:
        raise FusetuneError(
            f"input {spec.name!r} has shape {tuple(shape)}, but this module was built for "
            f"{spec.shape}; rebuild with --input {spec.name}={','.join(map(str, shape))}"
        )
    if dtype != spec.dtype:
        raise FusetuneError(
            f"input {spec.name!r} has dtype {dtype}, but this module was built for "
            f"{spec.dtype}; convert it first"
        )


def check_resident(spec: TensorSpec, tensor: Any, gpu: int) -> None:
    """Check an input, as TVM's tensor, of a module that is on GPU number `gpu`."""
    if tensor.device.type == "cuda" and (index := tensor.device.index) != gpu:
        raise FusetuneError(
            f"input {spec.name!r} is on GPU {index}, and the module on GPU {gpu}; move it, or load "
            f"the module with device='cuda:{index}'"
        )
    dtype = str(tensor.dtype)
    check_form(spec, tensor.shape, spec.dtype if dtype == stored_dtype(spec.dtype) else dtype)
    if not tensor.is_contiguous():
        raise FusetuneError(f"input {spec.name!r} is not contiguous; pass a copy")


def check_indices(spec: TensorSpec, array: Array) -> None:
    if spec.index_range is not None and array.size:
        low, high = spec.index_range
        if array.min() < low or array.max() >= high:
            raise FusetuneError(
                f"input {spec.name!r} holds values from {array.min()} to {array.max()}, but it "
                f"indexes a table and must lie from {low} to {high - 1}"
            )


def checked(variant: Variant, results: list[Any]) -> list[Any]:
    """Return a call's outputs, unless an index that it computed was out of range."""
    if not variant.checks:
        return results
    for check, (least, most) in zip(variant.checks, results[-1].reshape(-1, 2), strict=True):
        if least < check.low or most >= check.high:
            raise FusetuneError(
                f"on these inputs, {check.subject} run from {least} to {most}, but must lie from "
                f"{check.low} to {check.high - 1}"
            )
    return results[:-1]


def host_array(spec: TensorSpec, value: Any) -> Array:
    """Return `value` as a checked array of its stored type, which may lie anywhere in memory."""
    try:
        array = from_torch(value) if is_torch(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FusetuneError(f"input {spec.name!r} is not a CPU array: {error}") from error
    check_form(spec, array.shape, array.dtype)
    check_indices(spec, array)
    return as_stored(array)


def lendable(spec: TensorSpec, value: Any) -> Array:
    """Like `host_array`, and in one piece. DLPack lends only arrays that can change."""
    array = host_array(spec, value)
    return array if array.flags.c_contiguous and array.flags.writeable else array.copy()
