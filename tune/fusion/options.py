"""What a user can change about fusion."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from fusetune.core.families import FAMILIES
from fusetune.core.families.family import Family
from fusetune.core.precision import FULL, Precision
from fusetune.core.quantization import Quantization
from fusetune.fusion.ir.pattern import Pattern

FUSIONS = (
    "batch-norm",
    "tying",
    "loops",
    "hoisting",
    "cells",
    "integers",
    "padding",
    "activations",
    "resize",
    "horizontal",
    "gates",
    "rotary",
    "concat-regions",
    "patterns",
    "attention",
    "norms",
    "epilogues",
    "regions",
    "prologues",
    "read-maps",
    "write-maps",
    "concat",
    "batching",
    "programs",
    "grouping",
    "casts",
)
"""The names that `--no-fuse` takes. docs/fusion.md says what each does."""

BY_SIZE = frozenset({"batching", "grouping"})
"""These join kernels only while they are small, so a model over ranges does without them."""

IN_PROGRAMS = (
    "programs",
    "patterns",
    "norms",
    "epilogues",
    "regions",
    "prologues",
    "read-maps",
    "write-maps",
)
"""Programs would fuse what these do. So with one of them off, no kernels join as programs."""


@dataclass(frozen=True)
class FusionOptions:
    disabled: frozenset[str] = frozenset()
    patterns: tuple[Pattern, ...] = ()
    precision: Precision = FULL
    dump_folder: Path | None = None
    quantization: Quantization | None = None
    families: Container[type[Family]] = field(default_factory=lambda: FAMILIES)
    """Those that the device has templates for. Another's operators become generic kernels."""
    narrow_types: Container[str] = ()
    """Those of half precision that the device's kernels convert as they read and write."""
    rounding: Container[type[Family]] | None = None
    """If only these families can follow the precision, each rounds for itself what it reads. A
    tensor between kernels then stays wide, unless `narrow_tensors` finds only such readers."""
    weightless: Precision | None = None
    """Products of two computed tensors have this in the place of `precision`."""
    is_for_gpu: bool = False
    """A family's templates gain more or less over programs there."""
    allows_halves: bool = True
    """Whether the target gains from weights that are stored in float16."""
    daring: float = 1
    """Kernels join as a program if its estimate is below this many times the sum of theirs."""

    def allows(self, fusion: str) -> bool:
        assert fusion in FUSIONS
        return fusion not in self.disabled
