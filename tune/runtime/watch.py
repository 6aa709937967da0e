"""Copies out the tensors that a module's kernels pass among themselves."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.runtime.library import runtime_function
from fusetune.runtime.module import Module
from fusetune.runtime.profile import Events

Argument = tuple[int, int]
"""The number of a call in running order, and a position among that kernel's arguments."""


def watch(
    module: Module, inputs: Mapping[str, Array], wanted: Collection[Argument]
) -> dict[Argument, Array]:
    """Run the module, and return those buffers as each call leaves them. It stays slower."""
    events = Events(module._picker.variant_for(inputs).running_kernels())
    found: dict[Argument, Array] = {}

    def hook(name: str, *arguments: Any) -> None:
        call, is_after = events.next(name)
        if call is None or not is_after:
            return
        for position, each in enumerate(arguments):
            if (call, position) in wanted:
                found[call, position] = _on_the_host(each)

    assert module._executor is not None
    module._executor.instrument(hook)
    module.run(inputs)
    return found


def _on_the_host(tensor: Any) -> Array:
    array = np.empty(tensor.shape, str(tensor.dtype))
    copy = runtime_function("runtime.TVMTensorCopyToBytes")
    copy(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return array
