"""The devices that kernels are scheduled for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class InstructionSet:
    """A level of a processor architecture. Code is generated for the level, not for one model."""

    triple: str
    llvm_cpu: str
    flags: frozenset[str]
    """What /proc/cpuinfo must list."""
    lanes: int
    """float32 elements in a vector register."""
    registers: int


_X86 = "x86_64-linux-gnu"
_SSE4 = frozenset({"sse4_1", "sse4_2", "ssse3", "popcnt"})
_AVX2 = _SSE4 | {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Within an architecture, the widest comes first.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(_X86, "x86-64-v4", _AVX512, lanes=16, registers=32),
    "avx2": InstructionSet(_X86, "x86-64-v3", _AVX2, lanes=8, registers=16),
    "sse4": InstructionSet(_X86, "x86-64-v2", _SSE4, lanes=4, registers=16),
    "neon": InstructionSet("aarch64-linux-gnu", "generic", frozenset({"asimd"}), 4, 32),
}


@dataclass(frozen=True)
class Device:
    """Where a time was measured. Records count as measured only on an equal device."""

    kind: str
    model: str
    isa: str
    threads: int
    # Hypervisors report caches inconsistently, so they guide estimates and identify nothing.
    l1_bytes: int = field(default=32 << 10, compare=False)
    l2_bytes: int = field(default=512 << 10, compare=False)

    @property
    def lanes(self) -> int:
        return INSTRUCTION_SETS[self.isa].lanes

    @property
    def registers(self) -> int:
        return INSTRUCTION_SETS[self.isa].registers

    def __str__(self) -> str:
        return f"{self.model}, {self.isa}, {self.threads} thread{'s' * (self.threads > 1)}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Device:
        return Device(
            str(data["kind"]),
            str(data["model"]),
            str(data["isa"]),
            int(data["threads"]),
            int(data["l1_bytes"]),
            int(data["l2_bytes"]),
        )
