"""Statements for the few operators that a tensor expression cannot define, such as a sort.

Each outermost `parallel` loop is shared among a CPU's threads, and on a GPU it is one launch. So
its iterations must be independent, and whatever else a function does belongs in a loop of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from fusetune.core.size import live
from fusetune.tir.statements import Expr, integer


class Vector:
    """A buffer of one axis."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __getitem__(self, index: Expr) -> Expr:
        return self._buffer[live(index)]

    def __setitem__(self, index: Expr, value: Expr) -> None:
        tir.buffer_store(
            self._buffer, tirx.convert(live(value)).astype(self._buffer.ty.dtype), [live(index)]
        )


class Variable:
    """A number that one iteration of a parallel loop keeps for itself."""

    def __init__(self, first: Expr, dtype: str = "int64") -> None:
        self._cell = Vector(tir.alloc_buffer([1], dtype, scope="local", layout=None))
        self.value = first

    @property
    def value(self) -> Expr:
        return self._cell[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._cell[0] = value


def fixed(value: Expr) -> Expr:
    """Compute `value` here, once."""
    return Variable(value, str(value.ty.dtype)).value


@contextmanager
def parallel(count: int) -> Iterator[Expr]:
    """Unlike `statements.parallel`, leave the index unbound, as TVM's schedules need it."""
    with tir.parallel(integer(0), integer(count)) as index:
        yield index


def by_statements(
    write: Callable[..., None], inputs: Sequence[Any], outputs: Sequence[tuple[int, str]]
) -> Any:
    """Return the first of the `outputs`, each a size and a dtype. The others are scratch.

    `write` gets a Vector for each of the inputs, which have one axis, and for each output.
    """

    def body(sources: Sequence[Any], targets: Sequence[Any]) -> Any:
        with IRBuilder() as builder:
            with tir.attr(0, "fusetune.statements", 0):
                # Or TVM would move scratch that one loop uses into that loop, and shrink it there.
                for each in targets[1:]:
                    tir.evaluate(each.data)
                write(*map(Vector, (*sources, *targets)))
            return builder.get()

    def declared(shape: Sequence[Any], dtype: str) -> Any:
        return tirx.decl_buffer(shape, dtype, layout=None)

    results = te.extern(
        [[integer(size)] for size, _ in outputs],
        list(inputs),
        body,
        dtype=[dtype for _, dtype in outputs],
        in_buffers=[declared(each.shape, each.dtype) for each in inputs],
        out_buffers=[declared([integer(size)], dtype) for size, dtype in outputs],
    )
    return results[0] if isinstance(results, list) else results
