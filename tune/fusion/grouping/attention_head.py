"""The head of an attention's kernel, whether the source named it or spelled it out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf, prod

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.families import Attention
from fusetune.core.families.family import Anchor
from fusetune.core.region import current
from fusetune.core.view import Shape, View
from fusetune.core.workload import ANCHOR, Step
from fusetune.fusion.grouping.heads import Head, Input, Use
from fusetune.fusion.ir.graph import Graph
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, shape_of
from fusetune.operators.named_attention import NamedAttention, ScoreStep
from fusetune.operators.tables import table_of

_HIDING = -1e30
"""Added to a score, or put in its place, anything lower leaves it no weight in float32."""


def attention_head(
    family: Attention,
    members: tuple[Var, ...],
    products: Sequence[tuple[Expr, Use]],
    batch: Shape,
    prologue: tuple[Step, ...],
    masks: Sequence[Input],
) -> Head:
    """`products` has Q, K and V, each with the place where `members` read it."""
    (q, q_use), (k, k_use), (v, v_use) = products
    *result_batch, queries, features = shape_of(members[-1])
    depth, keys = shape_of(k)[-2:]
    inputs = (
        Input(q, (q_use,), partial(as_batch, (*batch, queries, depth))),
        Input(k, (k_use,), partial(_in_place, (*batch, depth, keys))),
        Input(v, (v_use,), partial(_in_place, (*result_batch, keys, features))),
        *masks,
    )
    anchor = Anchor(family, (prod(batch), queries, features), _layout(members[-1]))
    return Head(anchor, members, inputs, prologue, ("attention",))


def head_of_named(graph: Graph, var: Var, attention: NamedAttention) -> Head:
    """Its steps become the prologue as they are, but for a constant mask that is causal."""
    scores = (*shape_of(var)[:-1], shape_of(attention.key)[-1])
    operands = [step.operand for step in attention.steps if step.operand is not None]
    is_alone = len({each for each in operands if not calls.is_scalar(each)}) == 1
    steps, causal = list(attention.steps), None
    for position, step in enumerate(steps):
        # Only sums leave a hidden score hidden.
        is_final = all(later.op == "add" for later in steps[position + 1 :])
        if is_final and (causal := _diagonal_of(graph, step, scores, is_alone)) is not None:
            del steps[position]
            break
    prologue, masks = _prologue(graph, steps)
    uses = {m: tuple((var, 3 + i) for i, x in enumerate(operands) if x.same_as(m)) for m in masks}
    products = attention.query, attention.key, attention.value
    return attention_head(
        Attention(causal, "empty" if attention.zeroes_empty_rows else None),
        (var,),
        [(each, (var, position)) for position, each in enumerate(products)],
        scores[:-2],
        prologue,
        [Input(mask, own, partial(as_batch, scores)) for mask, own in uses.items()],
    )


def _prologue(graph: Graph, steps: Sequence[ScoreStep]) -> tuple[tuple[Step, ...], list[Expr]]:
    masks: dict[Expr, str] = {}
    prologue: list[Step] = []
    for step in steps:
        scores, names = f"t{len(prologue) - 1}" if prologue else ANCHOR, []
        if step.operand is not None and graph.is_number(step.operand):
            names = [repr(calls.scalar_value(step.operand))]
        elif step.operand is not None:
            names = [masks.setdefault(step.operand, f"x{len(masks)}")]
        args = (*names, scores, repr(-inf)) if step.op == "where" else (scores, *names)
        prologue.append(Step(step.op, args))
    return tuple(prologue), list(masks)


def _diagonal_of(graph: Graph, step: ScoreStep, scores: Shape, is_alone: bool) -> int | None:
    if step.op not in ("add", "where") or not (table := table_of(step.operand, graph.producer)):
        return None
    mask = table.values
    if step.op == "add":
        return causal_diagonal(mask == 0, mask[mask != 0], scores, is_alone)
    return causal_diagonal(mask, np.array(-inf), scores, is_alone)


def causal_diagonal(visible: Array, others: Array, scores: Shape, is_alone: bool) -> int | None:
    """Return d if a mask only hides from each query i the keys after i + d. Those are never read.

    `others` is what it adds to the scores that are not `visible`, or puts in their place. Unless it
    `is_alone`, another mask may lower a whole row as far, so that only minus infinity hides.
    """
    queries, keys = map(current().largest, scores[-2:])
    hides = (others <= (_HIDING if is_alone else -inf)).all()
    if not hides or visible.shape[-2:] != (queries, keys):
        return None
    diagonal = int(visible.reshape(-1, keys)[0].sum()) - 1
    is_causal = diagonal >= 0 and (visible == np.tri(queries, keys, diagonal, bool)).all()
    return diagonal if is_causal else None


def _layout(var: Var) -> tuple[int, ...]:
    """Keep each token's heads together, as the projection after attention reads them."""
    *batch, tokens, features = range(len(shape_of(var)))
    return (*batch[:1], tokens, *batch[1:], features)


def as_batch(shape: Shape, view: View) -> View:
    return view.broadcast(shape).merge(len(shape) - 2, 1, 1)


def _in_place(shape: Shape, view: View) -> View | None:
    """Keys and values are walked by plain strides."""
    return None if any(len(axis) > 1 for axis in view.axes[-2:]) else as_batch(shape, view)
