"""Timing each kernel inside a model, with the caches as the kernels before it leave them."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.formats.manifest import Kernel
from fusetune.runtime.module import Module
from fusetune.runtime.picker import VariantPicker

_FEWEST_CALLS, _MOST_CALLS = 3, 100


class Profiler:
    """The module is slower ever after. A time includes a few microseconds of this hook, and on a
    GPU a wait for the launch.
    """

    def __init__(self, module: Module) -> None:
        self._module, self._picker = module.instance(), VariantPicker(module.variants)
        names, marks = self._names, self._marks = set[str](), list[float]()
        assert self._module._executor is not None
        self._module._executor.instrument(
            lambda name, *_: marks.append(time.perf_counter()) if name in names else None
        )

    def kernels(self, inputs: Mapping[str, Any]) -> Sequence[Kernel]:
        """Return those that these inputs run, in order."""
        _, variant = self._picker.pick([inputs[spec.name] for spec in self._module.inputs])
        return variant.running_kernels()

    def spans(
        self, inputs: Mapping[str, Any], seconds: float, fewest: int = _FEWEST_CALLS
    ) -> Array:
        """Return [call, kernel, its start and end], of about so many seconds after a first call."""
        kernels, calls = self.kernels(inputs), list[Array]()
        self._names.update(each.name for each in kernels)
        deadline = time.perf_counter() + seconds
        while len(calls) <= fewest or (
            time.perf_counter() < deadline and len(calls) <= _MOST_CALLS
        ):
            self._module.reset()
            self._marks.clear()
            self._module.run(inputs)
            calls.append(np.reshape(self._marks, (len(kernels), 2)))
        return np.array(calls[1:])


def median_seconds(spans: Array) -> Array:
    """Return each kernel's."""
    return np.asarray(np.median(spans[..., 1] - spans[..., 0], axis=0))
