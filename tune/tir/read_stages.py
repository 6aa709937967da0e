"""Reads TIR as the stages of a program, if it is a sequence of perfect nests with one block each.

That is the form of a tensor expression, and so of nearly every operator's definition.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from fusetune.core.programs.arithmetic import TRUE, number
from fusetune.core.programs.bounds import bounds, is_at_most
from fusetune.core.programs.combiners import COMBINERS, carried, fold, reduction
from fusetune.core.programs.nests import ON_TERMS, Nests, Tensor, Term, apply, select
from fusetune.core.programs.values import INDEX, REDUCED, SPATIAL, Value, in_order
from fusetune.core.scalars import PRIMITIVES, SCALARS
from fusetune.tir.search import branches_of, callee_of, nodes
from fusetune.tir.sizes import lengths, size_named

Expr = Any

_BINARY = {
    **{getattr(tirx, f"Bitwise{name}"): name.lower() for name in ("And", "Or", "Xor")},
    **{getattr(tirx, name): name.lower() for name in ("Add", "Mod", "And", "Or")},
    tirx.Sub: "subtract",
    tirx.Mul: "multiply",
    tirx.Div: "divide",
    tirx.FloorDiv: "floor_divide",
    tirx.FloorMod: "floor_mod",
    tirx.Min: "minimum",
    tirx.Max: "maximum",
    tirx.LShift: "left_shift",
    tirx.RShift: "right_shift",
    tirx.EQ: "equal",
    tirx.LT: "less",
    tirx.LE: "less_equal",
}
_MIRRORED = {tirx.GT: "less", tirx.GE: "less_equal"}
_CALLS = {"fabs": "abs", "pow": "power", "nearbyint": "rint", "round": "rint", "fmod": "mod"}
_COMMUTING = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


class NotAProgram(Exception):
    """The text says why."""


def read_stages(function: tirx.PrimFunc, nests: Nests, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add its stages to `nests`, and return the temporaries that hold its results."""
    root = function.body.block if isinstance(function.body, s_tir.SBlockRealize) else None
    body = root.body if root is not None and not root.iter_vars else function.body
    buffers = dict(zip(function.params, inputs, strict=False))
    for nest in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
        _Nest(nests, buffers).read(nest)
    return [buffers[each] for each in list(function.params)[len(inputs) :]]


class _Nest:
    def __init__(self, nests: Nests, buffers: dict[Expr, Tensor]) -> None:
        self._nests, self._buffers = nests, buffers
        self._names: dict[Expr, Term] = {}
        self._totals: dict[Expr, Term] = {}
        """What each buffer that the block writes holds at this point of its body."""
        self._place: list[Term] = []

    def read(self, statement: Any) -> None:
        block = self._enter(statement)
        stores = nodes(block.body, tirx.BufferStore)
        written = list(dict.fromkeys(each.buffer for each in stores))
        if not stores or any(each in self._buffers for each in written):
            raise NotAProgram("it writes a buffer in several nests")
        self._place = self._indices(stores[0].indices, TRUE)
        if block.init is None:
            self._run(block.body)
            results = [self._totals[each].value for each in written]
        else:
            results = self._reduced(block, written)
        for buffer, result in zip(written, results, strict=True):
            self._buffers[buffer] = self._nests.temporary(lengths(buffer.ty.shape), result.dtype)
        own = zip(written, results, strict=True)
        self._nests.end_stage(*(self._buffers[b].store(self._place, Term(x)) for b, x in own))

    def _enter(self, statement: Any) -> Any:
        loops = []
        while isinstance(statement, tirx.For) and statement.step is None:
            loops.append(statement)
            statement = statement.body
        if not isinstance(statement, s_tir.SBlockRealize):
            raise NotAProgram("its loops are not a perfect nest around one block")
        block = statement.block
        pairs = list(zip(block.iter_vars, statement.iter_values, strict=True))
        summed = (value for axis, value in pairs if axis.iter_type == axis.CommReduce)
        reduced = {var for each in summed for var in nodes(each, tvm.ir.Var)}
        for loop in loops:
            start, extent = (self._term(e).astype(INDEX) for e in (loop.min, loop.extent))
            if extent.value.op != "number" or not is_at_most(1, extent.value.detail):
                raise NotAProgram("a loop's length varies")
            kind = REDUCED if loop.loop_var in reduced else SPATIAL
            (axis,) = self._nests.over([extent.value.detail], kind)
            self._names[loop.loop_var] = (axis + start).astype(str(loop.loop_var.ty.dtype))
        self._names |= {axis.var: self._term(v).astype(str(axis.var.ty.dtype)) for axis, v in pairs}
        is_plain = not block.match_buffers and not block.alloc_buffers
        if not is_plain or self._term(statement.predicate).value is not TRUE:
            raise NotAProgram("a block has buffers or a condition of its own")
        if reduced and block.init is None:
            raise NotAProgram("a reduction has no first value")
        return block

    def _reduced(self, block: Any, written: Sequence[Expr]) -> list[Value]:
        """A sum, a product or an extreme may be reordered. Anything else keeps its order."""
        self._run(block.init)
        if set(self._totals) != set(written):
            raise NotAProgram("a reduction has no first value")
        starts = [self._totals[each].value for each in written]
        olds = [carried(part, start.dtype) for part, start in enumerate(starts)]
        self._totals = dict(zip(written, map(Term, olds), strict=True))
        self._run(block.body)
        steps = [self._totals[each].value for each in written]
        if any(axis.op == REDUCED for each in starts for axis in each.axes):
            raise NotAProgram("a reduction's first value depends on its steps")
        results = [_commuting(*each) for each in zip(starts, olds, steps, strict=True)]
        return [each for each in results if each] if all(results) else fold(starts, steps)

    def _run(self, statement: Any) -> None:
        for each in statement.seq if isinstance(statement, tirx.SeqStmt) else [statement]:
            if isinstance(each, tirx.Bind):
                self._names[each.var] = self._term(each.value)
            elif isinstance(each, tirx.BufferStore) and self._is_here(each.indices):
                self._totals[each.buffer] = self._term(each.value)
            else:
                raise NotAProgram("its loops do more than compute one element at a time")

    def _is_here(self, indices: Sequence[Expr]) -> bool:
        return self._indices(indices, TRUE) == self._place

    def _indices(self, indices: Sequence[Expr], guard: Value) -> list[Term]:
        return [self._term(each, guard).astype(INDEX) for each in indices]

    def _term(self, expr: Expr, guard: Value = TRUE) -> Term:
        """`guard` is the condition of the branch that `expr` is in."""
        kind, dtype = type(expr), str(expr.ty.dtype)
        if "x" in dtype or "bfloat" in dtype:
            raise NotAProgram(f"it computes in {dtype}")
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return Term(number(expr.value, dtype))
        if isinstance(expr, tvm.ir.Var):
            if (size := size_named(expr.name)) is None and expr not in self._names:
                raise NotAProgram("a block has loops or variables of its own")
            return Term(number(size)) if size else self._names[expr]
        if isinstance(expr, tvm.ir.TensorLoad):
            return self._load(expr, guard)
        if branches := branches_of(expr):
            test = self._term(branches[0], guard)
            guards = (test & Term(guard)).value, (apply("not", test) & Term(guard)).value
            return select(test, *map(self._term, branches[1:], guards))
        if kind is tirx.Cast:
            return self._term(expr.value, guard).astype(dtype)
        if kind in (tirx.Not, tirx.BitwiseNot):
            return apply("not", self._term(expr.a, guard))
        if kind in _BINARY or kind in _MIRRORED or kind is tirx.NE:
            return _binary(kind, self._term(expr.a, guard), self._term(expr.b, guard))
        if not (name := callee_of(expr)):
            raise NotAProgram(f"it has a {kind.__name__}")
        if not all(hasattr(each.ty, "dtype") for each in expr.args):
            raise NotAProgram(f"it calls {name}")
        return _called(name, dtype, [self._term(each, guard) for each in expr.args])

    def _load(self, expr: Expr, guard: Value) -> Term:
        """An index that was read from memory is held inside its axis."""
        if expr.source in self._totals and self._is_here(expr.indices):
            return self._totals[expr.source]
        if (tensor := self._buffers.get(expr.source)) is None:
            raise NotAProgram("it reads what an earlier step of the same loops wrote")
        indices, is_inside = self._indices(expr.indices, guard), True
        for axis, length in enumerate(tensor.shape):
            low, high = bounds(indices[axis].value)
            if any(each.op in ("load", "carried") for each in in_order([indices[axis].value])):
                indices[axis] = indices[axis].clamped(0, length - 1)
            elif not (is_at_most(0, low) and is_at_most(high + 1, length)):
                is_inside = False
        return tensor(indices, TRUE if is_inside else guard).astype(str(expr.ty.dtype))


def _commuting(start: Value, old: Value, step: Value) -> Value | None:
    terms = [each for each in step.args if each is not old]
    op, term = step.op, terms[0] if len(terms) == 1 and len(step.args) == 2 else None
    if op == "linear" and step.linear[0].get(old) == 1:
        op, term = "add", (Term(step) - Term(old)).value
    if op not in _COMMUTING or not term or any(each.op == "carried" for each in in_order([term])):
        return None
    (total,) = reduction(_COMMUTING[op], term)
    is_neutral = total.op in COMBINERS and [start] == COMBINERS[total.op].start([term])
    return total if is_neutral else apply(op, start, total).value


def _binary(kind: type, a: Term, b: Term) -> Term:
    if kind in _MIRRORED:
        return apply(_MIRRORED[kind], b, a)
    if kind is tirx.NE:
        return apply("not", apply("equal", a, b))
    if a.value.is_float and kind in (tirx.FloorDiv, tirx.FloorMod):
        raise NotAProgram("it divides floats as integers")
    return apply(_BINARY[kind], a, b)


def _called(name: str, dtype: str, args: Sequence[Term]) -> Term:
    if name == "reinterpret" and dtype != "handle":
        return Term(Value.of("reinterpret", dtype, [args[0].value]))
    if (op := _CALLS.get(name, name)) in PRIMITIVES:
        return apply(op, *args)
    if name in ("sigmoid", "rsqrt"):
        return SCALARS[name].formula(ON_TERMS, *args)  # type: ignore[no-any-return]
    if name == "likely":
        return args[0]
    raise NotAProgram(f"it calls {name}")
