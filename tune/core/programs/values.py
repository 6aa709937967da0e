"""The scalars of a program. Equal ones are one object, so a DAG has no common subexpressions.

| op | args | detail |
| --- | --- | --- |
| `spatial`, `reduced`, `scanned` | | An axis's number in its stage, and its extent |
| `number` | | An integer, a `Size`, or a float as text |
| `linear` | Integers of 64 bits | A coefficient for each, and then a constant |
| One of `PRIMITIVES` | Its operands | |
| `load` | A condition, and the indices. It is 0 where that fails | The buffer |
| `store` | A condition, the value, and the indices | The buffer |
| One of `COMBINERS` | The terms, over all reduced axes | Which of its results |
| `fold` | The first value of each `carried`, and then the next of each | Which of those |
| `carried` | | Its number |

A fold takes its steps in order. Over reduced axes it is the last value, and over scanned ones
the value after each step. `arithmetic.py` makes values in their simplest form.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

SPATIAL, REDUCED, SCANNED = AXIS_KINDS = "spatial", "reduced", "scanned"
REDUCTIONS = ("sum", "prod", "max", "min", "peak", "argmax", "argmin", "rescaled", "fold")
INDEX = "int64"

Whole = Any
"""An integer or a `Size`."""

_MADE: WeakValueDictionary[tuple[Any, ...], Value] = WeakValueDictionary()


class Value:
    op: str
    dtype: str
    args: tuple[Value, ...]
    detail: Any
    axes: frozenset[Value]
    """Those along which it varies."""
    digests: tuple[int, int]
    """They order values alike in every process. The first ignores numbers of axes and buffers."""

    @staticmethod
    def of(op: str, dtype: str, args: Iterable[Value] = (), detail: Any = None) -> Value:
        """Return exactly this node, with nothing simplified."""
        args = tuple(args)
        if (known := _MADE.get(key := (op, dtype, args, detail))) is not None:
            return known
        new = Value()
        new.op, new.dtype, new.args, new.detail = key
        new.axes = frozenset([new] if op in AXIS_KINDS else ()).union(*(a.axes for a in args))
        if op in REDUCTIONS:
            new.axes = frozenset(axis for axis in new.axes if axis.op != REDUCED)
        nameless = detail[1] if op in AXIS_KINDS else None if op in ("load", "store") else detail
        new.digests = (
            zlib.crc32(repr((op, dtype, nameless, [a.digests[0] for a in args])).encode()),
            zlib.crc32(repr((op, dtype, detail, [a.digests[1] for a in args])).encode()),
        )
        return _MADE.setdefault(key, new)

    @property
    def extent(self) -> Whole:
        return self.detail[1]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def condition(self) -> Value:
        return self.args[0]

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.args[2 if self.op == "store" else 1 :]

    @cached_property
    def linear(self) -> tuple[dict[Value, Whole], Whole]:
        """An index as the coefficient of each term, and a constant."""
        if self.op == "linear":
            return dict(zip(self.args, self.detail, strict=False)), self.detail[-1]
        return ({}, self.detail) if self.op == "number" else ({self: 1}, 0)

    def __repr__(self) -> str:
        return f"{self.op}:{self.dtype}{'' if self.detail is None else [self.detail]}"


def axis(kind: str, number: int, extent: Whole) -> Value:
    return Value.of(kind, INDEX, (), (number, extent))


def in_order(roots: Iterable[Value], leaves: Iterable[str] = ()) -> list[Value]:
    """List all that the roots depend on, each after its arguments. Those of `leaves` stay out."""
    found: dict[Value, None] = {}
    leaves, pending = set(leaves), [(root, False) for root in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready or value.op in leaves:
            found[value] = None
        elif value not in found:
            pending.append((value, True))
            pending += [(each, False) for each in reversed(value.args) if each not in found]
    return list(found)
