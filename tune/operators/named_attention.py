"""An attention that the source names, as one operator of the graph.

Relax's own has no masks of truth values, no cap on the scores and no rule for rows that see
nothing. So this one is a call of a packed function, which fusion replaces and nothing ever calls.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import tvm
from tvm import relax

_NAME = "fusetune.attention"
_ZEROING = ("max", "equal", "where")

Emit = Callable[[Any, tuple[str, ...]], Any]
"""Binds a call, which stands for the source's operators of those names, and returns its value."""


@dataclass(frozen=True)
class ScoreStep:
    """One change to the scores: `tanh`; `multiply`, `divide` or `add` with `operand`; or `where`,
    which hides the scores at which `operand` is false. It stands for the operators `sources`.
    """

    op: str
    operand: Any
    sources: tuple[str, ...]

    def applied_to(self, scores: Any) -> Any:
        if self.op == "where":
            return relax.op.where(self.operand, scores, _number(-inf))
        operands = [] if self.operand is None else [self.operand]
        return getattr(relax.op, self.op)(scores, *operands)


@dataclass(frozen=True)
class NamedAttention:
    """softmax(steps(query × key)) × value, in float32. `key` is [..., depth, keys].

    No step changes the scores' shape. With `zeroes_empty_rows`, a query that sees no key gives 0.
    """

    query: Any
    key: Any
    value: Any
    steps: tuple[ScoreStep, ...]
    zeroes_empty_rows: bool

    def as_call(self, result: relax.TensorType) -> Any:
        """Its operands are the query, the key, the value, and then those of the steps."""
        forms = [(each.op, each.operand is not None, each.sources) for each in self.steps]
        text = tvm.ir.StringImm(json.dumps([forms, self.zeroes_empty_rows]))
        operands = (each.operand for each in self.steps if each.operand is not None)
        arguments = [text, self.query, self.key, self.value, *operands]
        return relax.call_dps_packed(_NAME, arguments, result)

    @staticmethod
    def of(call: Any) -> NamedAttention | None:
        """Undo `as_call`. Any other expression gives None."""
        callee = call.args[0] if isinstance(call, tvm.ir.Call) and call.args else None
        if not isinstance(callee, relax.ExternFunc) or callee.global_symbol != _NAME:
            return None
        text, query, key, value, *rest = call.args[1].fields
        (forms, zeroes), operands = json.loads(text.value), iter(rest)
        steps = (ScoreStep(op, next(operands) if has else None, tuple(s)) for op, has, s in forms)
        return NamedAttention(query, key, value, tuple(steps), zeroes)

    @property
    def sources(self) -> tuple[str, ...]:
        """The operators of `spell_out`, by which kernels are named."""
        steps = (name for step in self.steps for name in step.sources)
        return "matmul", *steps, "softmax", *_ZEROING * self.zeroes_empty_rows, "matmul"

    def spell_out(self, emit: Emit) -> Any:
        """Write its definition in Relax's operators. The last call is returned, and not bound."""
        scores = emit(relax.op.matmul(self.query, self.key), ("matmul",))
        for step in self.steps:
            scores = emit(step.applied_to(scores), step.sources)
        last = len(scores.ty.shape) - 1
        weights = emit(relax.op.nn.softmax(scores, last), ("softmax",))
        if self.zeroes_empty_rows:
            peaks = emit(relax.op.max(scores, [last], True), ("max",))
            is_empty = emit(relax.op.equal(peaks, _number(-inf)), ("equal",))
            weights = emit(relax.op.where(is_empty, _number(0), weights), ("where",))
        return relax.op.matmul(weights, self.value)


def _number(value: float) -> Any:
    return relax.const(np.array(value, np.float32))
