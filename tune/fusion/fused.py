"""What fusion produces: kernels that read and write numbered buffers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import tvm

from fusetune.core.arrays import Array
from fusetune.core.view import Shape, View
from fusetune.core.workload import Workload


@dataclass(frozen=True)
class Unfused:
    """A fused function's own operators, one after another: its reference in verification.

    `reads` and `writes` show the kernel's buffers as that `main` takes and returns them.
    """

    module: tvm.IRModule
    reads: tuple[View, ...]
    writes: tuple[View, ...]


@dataclass(frozen=True)
class FusedFunction:
    """An anchor with its read maps, epilogue and write map. `body` is a generic anchor's TIR."""

    workload: Workload
    unfused: Unfused
    body: tvm.tirx.PrimFunc | None = None


@dataclass(frozen=True)
class KernelCall:
    """One call of the fused function for `workload`, which stands for the model's `ops`."""

    workload: Workload
    ops: tuple[str, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Result:
    """A model output. It has a row-major buffer to itself."""

    buffer: int
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class FusedGraph:
    """The model's inputs are the first buffers, in order and row-major."""

    constants: Mapping[int, Array]
    functions: Mapping[Workload, FusedFunction]
    calls: tuple[KernelCall, ...]
    results: tuple[Result, ...]
