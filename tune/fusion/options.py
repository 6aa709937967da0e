"""What a user can change about fusion."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fusetune.core.quantization import Quantization
from fusetune.fusion.ir.pattern import Pattern

FUSIONS = (
    "batch-norm",
    "padding",
    "activations",
    "resize",
    "horizontal",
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
    "grouping",
)
"""The names that `--no-fuse` takes. docs/fusion.md says what each does."""


@dataclass(frozen=True)
class FusionOptions:
    disabled: frozenset[str] = frozenset()
    patterns: tuple[Pattern, ...] = ()
    precision: str = "fp32"
    dump_folder: Path | None = None
    quantization: Quantization | None = None

    def allows(self, fusion: str) -> bool:
        assert fusion in FUSIONS
        return fusion not in self.disabled
