"""What every frontend produces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import tvm

from fusetune.core.arrays import Array
from fusetune.core.manifest import TensorSpec
from fusetune.frontends.algebra.graph import Traced
from fusetune.frontends.sizes import Sizing


class Reference(Protocol):
    """Computes the outputs in the source framework. It serves only to check a module."""

    @property
    def name(self) -> str: ...

    def __call__(self, inputs: Mapping[str, Array], /) -> Sequence[Array]: ...


@dataclass(frozen=True)
class NamedReference:
    name: str
    compute: Callable[[Mapping[str, Array]], Sequence[Array]]

    def __call__(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        return self.compute(inputs)


@dataclass(frozen=True)
class Model:
    """A network at one set of sizes, whose outputs are named `output_names`.

    `reweighted` imports it again at all its sizes, with other values for some of its weights.
    `unrounded` computes a model of half precision in float32.
    """

    traced: Traced
    output_names: tuple[str, ...]
    sizing: Sizing
    reference: Reference
    notes: tuple[str, ...] = ()
    reweighted: Callable[[Mapping[str, Array]], list[Model]] | None = None
    unrounded: Callable[[Mapping[str, Array]], Sequence[Array]] | None = None

    @property
    def module(self) -> tvm.IRModule:
        return self.traced.module

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.traced.inputs


def numbered_outputs(count: int) -> tuple[str, ...]:
    """Name the outputs of a source that gives them no names."""
    return ("output",) if count == 1 else tuple(f"output_{i}" for i in range(count))
