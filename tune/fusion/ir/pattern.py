"""Trees of operators, written as Python expressions. Declaring one needs no TVM."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusetune.core.errors import UsageError, summarize

ALTERNATIVES = "|"


def _binary(op: str, step: int = 1) -> Callable[[Term, Term | float], Term]:
    return lambda self, other: Term(op, (self, other)[::step])


@dataclass(frozen=True, eq=False)
class Term:
    """An operator on other terms and numbers. With no `op`, it stands for any one tensor."""

    op: str | None = None
    args: tuple[Term | float, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)

    __add__, __radd__ = _binary("add"), _binary("add", -1)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", -1)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", -1)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", -1)
    __matmul__, __pow__ = _binary("matmul"), _binary("power")
    __or__ = _binary(ALTERNATIVES)

    def __neg__(self) -> Term:
        return Term("negative", (self,))


class Operators:
    """`op.NAME(operands..., attribute=value)` is a term."""

    def __getattr__(self, name: str) -> Callable[..., Term]:
        return lambda *args, **attrs: Term(name, args, attrs)


class Pattern:
    """Operators that become one kernel wherever a model has them.

        bag = fusetune.Pattern("embedding_bag", lambda op, table, ids: op.sum(op.take(table, ids)))

    `expression` takes the operators, by the names that `fusetune explain` shows, and then the
    pattern's inputs. It can use + - * / @ and numbers, keywords for attributes that must be equal,
    and `a | b` for either of two forms.
    """

    def __init__(self, name: str, expression: Callable[..., Any]) -> None:
        if not isinstance(name, str) or not (name.isascii() and name.isidentifier()):
            raise UsageError(f"a pattern's name must be like embedding_bag, not {name!r}")
        try:
            count = len(inspect.signature(expression).parameters) - 1
            root = expression(Operators(), *(Term() for _ in range(count)))
        except Exception as error:
            raise UsageError(f"the pattern {name} failed with {summarize(error)}") from error
        if not isinstance(root, Term) or root.op is None:
            raise UsageError(f"the pattern {name} must return an operator, as in op.sum(x * y)")
        self.name = name
        self._root = root

    def __repr__(self) -> str:
        return f"<fusetune.Pattern {self.name}>"


def root_of(pattern: Pattern) -> Term:
    return pattern._root
