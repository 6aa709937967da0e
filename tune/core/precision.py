"""The arithmetic that `--precision` chooses, a row for each.

A precision says to what type products round their operands. Sums are in float32, or in
int32 for integers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: str
    """Of the products' operands, and on a GPU of the tensors between kernels that products read."""
    kernel_tolerance: float
    """The largest relative error of one candidate, against its unfused operators."""
    model_tolerance: float
    """The same for a whole module, against the model's framework."""
    is_narrow: bool = False
    """Whether that type has 16 bits, which a GPU multiplies on tensor cores."""
    back_ends: tuple[str, ...] | None = None
    """The kinds of device whose templates compute in it. None stands for all."""
    oldest_capability: int = 0
    """Of the GPUs that have instructions for it."""
    is_integer: bool = False
    """Whether the model gets quantisers. Its kernels then say in their families what they do."""
    is_mixed: bool = False
    """Whether each layer gets a precision of its own, to keep the model's error within a limit."""
    families: tuple[str, ...] | None = None
    """The only ones that it is for, if it is TF32. Their operands stay float32 in memory."""
    allows_shorts: bool = False
    """Whether a CPU may round to scaled int16, as `fusetune.core.shorts` says."""

    @property
    def exact_type(self) -> str:
        """A type with as many digits as products keep of an operand."""
        return "float16" if self.families else self.dtype

    def of(self, family: str) -> Precision:
        """Return what a product of that family computes in."""
        return self if not self.families else TF32 if family in self.families else FULL


FULL = Precision("fp32", "float32", 1e-4, 1e-3)
"""The default, in which nothing is rounded."""
HALF = Precision("fp16", "float16", 1e-2, 3e-2, is_narrow=True, back_ends=("cuda",))
BRAIN_FLOAT = Precision(
    "bf16", "bfloat16", 1e-2, 6e-2, is_narrow=True, oldest_capability=80, allows_shorts=True
)
SHORTS = Precision("int16", "float32", 3e-3, 2e-2, back_ends=("cpu",), allows_shorts=True)
TF32 = replace(
    HALF,
    name="tf32",
    dtype="float32",
    is_narrow=False,
    oldest_capability=80,
    families=("conv", "matmul"),
)
"""Tensor cores round float32 operands to float16's digits, and keep their range."""
INTEGERS = replace(
    FULL, name="int8", dtype="int8", model_tolerance=0.1, is_integer=True, is_mixed=True
)
"""Layers go back to floats until the model is within that tolerance. The module is then held to
`FULL`'s, against the same integers."""
AUTO = replace(FULL, name="auto", model_tolerance=1e-2, is_mixed=True)
"""The fastest mix within that tolerance. No kernel has it."""
SHORT_ROWS = Precision("short rows", "int16", 5e-4, 5e-3)
"""No user chooses it. A CPU rounds to it the rows that it multiplies by packed integers. Those of a
language model have outliers, beside which the other elements keep few of their bits."""

_TF32_ALONE = [replace(TF32, name=f"tf32-{each}", families=(each,)) for each in ("conv", "matmul")]
PRECISIONS = {
    each.name: each
    for each in (FULL, TF32, *_TF32_ALONE, HALF, BRAIN_FLOAT, SHORTS, INTEGERS, AUTO)
}

NARROW = {each.dtype: each for each in PRECISIONS.values() if each.is_narrow}
"""By their types, which are only a form of storage: a kernel widens them as it reads."""
