"""Finds where a term's operators are in a graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fusetune.fusion.ir.pattern import ALTERNATIVES, Term
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var
from fusetune.operators.plain_calls import plain_attribute

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
_NUMBER_TOLERANCE = 1e-6
"""Exporters round such constants as √2 to float32."""


@dataclass(frozen=True)
class Match:
    """What each input stands for, and the bindings that the operators matched, the root first."""

    inputs: Mapping[Term, Expr] = field(default_factory=dict)
    members: tuple[Var, ...] = ()


def match(term: Term, value: Expr, bindings: Mapping[Var, Expr]) -> Match | None:
    return next(_matches(term, value, bindings, Match()), None)


def _matches(
    term: Term | float, value: Expr, bindings: Mapping[Var, Expr], so_far: Match
) -> Iterator[Match]:
    if not isinstance(term, Term):
        if calls.is_scalar(value) and math.isclose(
            calls.scalar_value(value), term, rel_tol=_NUMBER_TOLERANCE
        ):
            yield so_far
    elif term.op is None:
        if so_far.inputs.get(term, value).same_as(value):
            yield Match({**so_far.inputs, term: value}, so_far.members)
    elif term.op == ALTERNATIVES:
        for form in term.args:
            yield from _matches(form, value, bindings, so_far)
    elif (call := bindings.get(value)) is not None:
        op, operands = calls.op_name(call), list(calls.operands(call))
        # Simplification has turned x * x and x ** 2 into this.
        if op == "square" and term.op == "multiply":
            op, operands = "multiply", operands * 2
        args = term.args[:1] if op == "square" and term.args[1:] == (2,) else term.args
        is_same = op == term.op or (op, term.op, len(args)) == ("square", "power", 1)
        if is_same and len(operands) == len(args) and _has_attributes(call, term):
            found = Match(so_far.inputs, (*so_far.members, value))
            yield from _all_match(args, operands, bindings, found)
            if op in _COMMUTATIVE:
                yield from _all_match(args, operands[::-1], bindings, found)


def _all_match(
    terms: Sequence[Term | float],
    values: Sequence[Expr],
    bindings: Mapping[Var, Expr],
    so_far: Match,
) -> Iterator[Match]:
    if not terms:
        yield so_far
        return
    for found in _matches(terms[0], values[0], bindings, so_far):
        yield from _all_match(terms[1:], values[1:], bindings, found)


def _has_attributes(call: Expr, term: Term) -> bool:
    actual = (plain_attribute(call.attrs) or {}) if term.attrs else {}
    return all(
        name in actual and actual[name] in (plain_attribute(wanted), [plain_attribute(wanted)])
        for name, wanted in term.attrs.items()
    )
