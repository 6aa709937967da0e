"""What every frontend produces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tvm

from fusetune.core.arrays import Array
from fusetune.core.manifest import TensorSpec

Reference = Callable[[Mapping[str, Array]], Sequence[Array]]


@dataclass(frozen=True)
class Model:
    """A network with fixed shapes, whose `main` takes `inputs` and returns `output_names` in order.

    `reference` computes the outputs in the source framework, and serves only to check a module.
    `examples` holds the real values that the user gave, if any.
    """

    module: tvm.IRModule
    inputs: tuple[TensorSpec, ...]
    output_names: tuple[str, ...]
    examples: Mapping[str, Array]
    reference: Reference
    reference_name: str
    notes: tuple[str, ...] = ()
