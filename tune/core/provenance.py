"""What is known of a constant besides its values. It follows the constant through the passes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fusetune.core.matrix import Matrix
from fusetune.core.precision import Precision
from fusetune.core.quantization import Quantized


@dataclass(frozen=True)
class Provenance:
    """`names` are those of the source model's weights that the constant was computed from.

    With `quantized`, its values are those integers times their scales, and may be stored so.
    With a `matrix`, a module holds that one's panels. It may then be a variable with no values.

    The value of one that `is_weight` is never written into a kernel, whose records would hold it.
    """

    names: tuple[str, ...] = ()
    quantized: Quantized | None = None
    matrix: Matrix | None = None
    is_weight: bool = False
    precision: Precision | None = None
    """That of the layer which multiplies by it, if the layers have different ones."""


def joined_names(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))
