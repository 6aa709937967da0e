"""The families of kernels, one a file, and how an operator or a record finds its own."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fusetune.core.families.attention import Attention as Attention
from fusetune.core.families.cached_attention import CachedAttention as CachedAttention
from fusetune.core.families.cached_attention import SourceAttention as SourceAttention
from fusetune.core.families.conv import Conv as Conv
from fusetune.core.families.elementwise import Elementwise as Elementwise
from fusetune.core.families.family import Anchor, Family, Operator
from fusetune.core.families.generic import Generic as Generic
from fusetune.core.families.group import Group as Group
from fusetune.core.families.integer import IntegerConv as IntegerConv
from fusetune.core.families.integer import IntegerMatmul as IntegerMatmul
from fusetune.core.families.matmul import Matmul as Matmul
from fusetune.core.families.packed import PackedMatmul as PackedMatmul
from fusetune.core.families.pool import Pool as Pool
from fusetune.core.families.program import Program as Program
from fusetune.core.families.recurrence import Recurrence as Recurrence
from fusetune.core.families.rows import Rows as Rows

# Where two recognise an operator, the earlier has it: a mean over an image is a pool.
FAMILIES: list[type[Family]] = [
    *(Matmul, Conv, IntegerMatmul, IntegerConv, PackedMatmul, Pool, Rows),
    *(Attention, CachedAttention, SourceAttention, Recurrence),
    *(Elementwise, Generic, Group, Program),
]


@dataclass(frozen=True)
class Unknown(Family):
    """What a record says that this release cannot read. It is kept as it is, and never built."""

    stored_name: str
    params: Mapping[str, Any]

    name = "unknown"

    def describe(self, shapes: str) -> str:
        return f"{self.params.get('op', self.stored_name)} {shapes}"

    def to_json(self) -> tuple[str, dict[str, Any]]:
        return self.stored_name, dict(self.params)


def may_recognize(name: str | None) -> bool:
    return any(name in family.operators for family in FAMILIES)


def recognize(operator: Operator, among: Container[type[Family]] = FAMILIES) -> Anchor | None:
    for family in FAMILIES:
        is_asked = operator.name in family.operators and family in among
        if is_asked and (anchor := family.recognize(operator)):
            return anchor
    return None


def family_from_json(name: str, params: Mapping[str, Any]) -> Family:
    """Undo `to_json`."""
    for kind in (each for each in FAMILIES if each.name == name):
        with suppress(TypeError, KeyError):
            family = kind.from_json(params)
            if family.to_json()[1].keys() == params.keys():
                return family
    return Unknown(name, dict(params))
