"""Recognises the user's own patterns. Each becomes one generic anchor."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

import tvm

from fusetune.core.errors import UsageError
from fusetune.core.families.family import Anchor
from fusetune.core.families.generic import Generic
from fusetune.fusion.grouping.heads import Head, Input, uses_of
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.match import match
from fusetune.fusion.ir.pattern import ALTERNATIVES, Pattern, Term, root_of
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators import calls
from fusetune.operators.calls import Var
from fusetune.operators.plain_calls import as_generic


def check_pattern(pattern: Pattern) -> None:
    names = (str(each) for each in tvm.ir.Op.list_op_names())
    known = {name.rpartition(".")[2] for name in names if name.startswith("relax.")}
    for term in _terms(root_of(pattern)):
        if not isinstance(term, Term | int | float):
            raise UsageError(
                f"the pattern {pattern.name} has the operand {term!r}; operands are its inputs, "
                "operators and numbers, and attributes are keywords"
            )
        if isinstance(term, Term) and term.op not in (*known, None, ALTERNATIVES):
            close = difflib.get_close_matches(str(term.op), known, n=1)
            raise UsageError(
                f"the pattern {pattern.name} has the unknown operator {term.op!r}"
                f"{f' (did you mean {close[0]}?)' if close else ''}; `fusetune explain` shows names"
            )


def _terms(term: object) -> Iterator[object]:
    yield term
    for arg in term.args if isinstance(term, Term) else ():
        yield from _terms(arg)


def recognize_pattern(pattern: Pattern, graph: Graph, var: Var) -> Head | Refusal | None:
    """Return the occurrence of `pattern` whose result is `var`, if there is one."""
    found = match(root_of(pattern), var, graph.bindings) if calls.is_tensor(var) else None
    if found is None or not found.members:
        return None
    members = graph.in_order(found.members)
    if reason := graph.escape(members[:-1], members):
        return Refusal(
            "patterns",
            graph.ops(members),
            Cause.LEAVES_PATTERN(f"in the pattern {pattern.name}, {reason}"),
        )
    read = [list(graph.reads[member]) for member in members]
    values = list(dict.fromkeys(v for each in read for v in each if v not in members))
    numbers = {value: number for number, value in enumerate([*values, *members])}
    described = (as_generic(graph.bindings[member], graph.functions) for member in members)
    steps = [
        {"op": each.op, **each.details, "reads": [numbers[value] for value in operands]}
        for each, operands in zip(described, read, strict=True)
    ]
    anchor = Anchor(Generic("pattern", {"steps": steps}), calls.shape_of(var))
    inputs = tuple(Input(value, uses_of(graph, members, value)) for value in values)
    return Head(anchor, members, inputs, label=(pattern.name,))
