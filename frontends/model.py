"""What every frontend produces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import tvm

from fusetune.core.arrays import Array
from fusetune.core.entries import CALL
from fusetune.core.quantization import Quantization
from fusetune.core.signature import TensorSpec
from fusetune.core.size import at
from fusetune.formats.manifest import Decoder
from fusetune.frontends.algebra.graph import Traced
from fusetune.frontends.sizes import Sizing
from fusetune.frontends.steering import SteeredReference

Compute = Callable[[Mapping[str, Array]], Sequence[Array]]


class Reference(Protocol):
    """Computes the outputs in the source framework. It serves only to check a module."""

    @property
    def name(self) -> str: ...

    def __call__(self, inputs: Mapping[str, Array], /) -> Sequence[Array]: ...


@dataclass(frozen=True)
class NamedReference:
    name: str
    compute: Compute

    def __call__(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        return self.compute(inputs)


@dataclass(frozen=True)
class Model:
    """A network at one set of sizes, whose outputs are named `output_names`.

    If its sizing has ranges, `traced` holds for all their sizes, and so do the references.

    `reweighted` imports it again at all its sizes, with other values for some of its weights.
    `unrounded` computes a model of half precision in float32.
    `resized` imports it at another sizing.
    """

    traced: Traced
    output_names: tuple[str, ...]
    sizing: Sizing
    reference: Reference
    notes: tuple[str, ...] = ()
    reweighted: Callable[[Mapping[str, Array]], list[Model]] | None = None
    unrounded: Compute | None = None
    resized: Callable[[Sizing], Model] | None = None
    steered: SteeredReference | None = None
    """The reference again, if the model has quantisers. It names them as `traced.taps` does."""
    exact: Compute | None = None
    """Computes the source in float64, from inputs of that type. It may fail to."""
    start: Callable[[], Compute] | None = None
    """With state: returns a reference that keeps its own. `reference` is a first call of one."""
    decoder: Decoder | None = None
    stored_as: Callable[[Quantization], list[Model]] | None = None
    """Imports it again with rounded weights, if its frontend can do that without a copy of them."""
    entry: str = CALL

    def at(self, sizes: Mapping[str, int]) -> Model:
        """Return it at other sizes within its ranges."""
        return replace(self, sizing=self.sizing.at(sizes))

    @property
    def module(self) -> tvm.IRModule:
        return self.traced.module

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return at(self.traced.inputs, self.sizing.sizes)


def numbered_outputs(count: int) -> tuple[str, ...]:
    """Name the outputs of a source that gives them no names."""
    return ("output",) if count == 1 else tuple(f"output_{i}" for i in range(count))
