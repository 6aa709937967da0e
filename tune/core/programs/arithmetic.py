"""Makes values in their simplest form. No rule here changes a result by a single bit.

Sums and multiples of 64-bit integers become one `linear`, so that an address shows its strides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusetune.core.programs.bounds import bounds, fits, is_at_most, linear_bounds
from fusetune.core.programs.values import INDEX, Value, Whole, in_order
from fusetune.core.scalars import PRIMITIVES
from fusetune.core.size import Size, exact_quotient, least, magnitude, most, whole_part

_COMMUTING = ("add", "multiply", "equal", "and", "or", "xor")
_ON_INDICES = (
    *("add", "subtract", "multiply", "negative", "floor_divide", "floor_mod", "divide", "mod"),
    *("minimum", "maximum", "less", "less_equal", "equal"),
)


def number(value: Any, dtype: str = INDEX) -> Value:
    if isinstance(value, Size):
        return cast(Value.of("number", INDEX, (), value), dtype)
    if "float" not in dtype:
        return Value.of("number", dtype, (), _wrapped(int(value), dtype))
    with np.errstate(over="ignore"):
        return Value.of("number", dtype, (), repr(float(np.array(value, dtype))))


def _wrapped(value: Whole, dtype: str = INDEX) -> Whole:
    if isinstance(value, Size) or (dtype == INDEX and abs(value) < 2**63):
        return value
    return int(bool(value)) if dtype == "bool" else int(np.uint64(value % 2**64).astype(dtype))


TRUE, FALSE = number(1, "bool"), number(0, "bool")


def known(value: Value) -> Any:
    """Return a plain number as NumPy's, and None for all else."""
    if value.op != "number" or isinstance(value.detail, Size):
        return None
    return np.array(float(value.detail) if value.is_float else value.detail, value.dtype)


def linear(parts: Iterable[tuple[Value, Whole]], constant: Whole = 0) -> Value:
    """Return the sum of each index times its factor, and the constant."""
    terms: dict[Value, Whole] = {}
    for part, factor in parts:
        own, rest = part.linear
        constant = constant + rest * factor
        for term, coefficient in own.items():
            terms[term] = _wrapped(terms.get(term, 0) + coefficient * factor)
    kept = sorted((t for t in terms if terms[t]), key=lambda t: (-magnitude(terms[t]), t.digests))
    if not kept:
        return number(constant)
    if len(kept) == 1 and terms[kept[0]] == 1 and not constant:
        return kept[0]
    return Value.of("linear", INDEX, kept, (*(terms[each] for each in kept), _wrapped(constant)))


def cast(value: Value, dtype: str) -> Value:
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return apply("not", apply("equal", value, 0))
    if (own := known(value)) is not None and np.isfinite(own):
        return number(own, dtype)
    if value.dtype == "bool":
        return select(value, number(1, dtype), 0)
    if value.op == "cast" and not value.is_float and _is_lossless(value):
        return cast(value.args[0], dtype)
    return Value.of("cast", dtype, [value])


def _is_lossless(conversion: Value) -> bool:
    (source,) = conversion.args
    return not source.is_float and fits(bounds(source), conversion.dtype)


def load(buffer: int, dtype: str, indices: Sequence[Value], condition: Value = TRUE) -> Value:
    if condition is FALSE:
        return number(0, dtype)
    return Value.of("load", dtype, [condition, *indices], buffer)


def store(buffer: int, value: Value, indices: Sequence[Value], condition: Value = TRUE) -> Value:
    return Value.of("store", value.dtype, [condition, value, *indices], buffer)


def select(condition: Value, a: Any, b: Any) -> Value:
    sides = a, b = _alike(a, b)
    if condition.op == "number" or a is b:
        return sides[condition is FALSE]
    if condition.op == "not":
        return select(condition.args[0], b, a)
    if {a, b} == {TRUE, FALSE}:
        return condition if a is TRUE else apply("not", condition)
    return Value.of("select", a.dtype, [condition, a, b])


def _alike(*operands: Any) -> list[Value]:
    dtype = next(each.dtype for each in operands if isinstance(each, Value))
    return [each if isinstance(each, Value) else number(each, dtype) for each in operands]


def apply(op: str, *operands: Any) -> Value:
    """Return one of the `PRIMITIVES`. A plain number takes the type of the other operands."""
    args, primitive = _alike(*operands), PRIMITIVES[op]
    dtype = args[0].dtype
    if dtype == "float16":
        wide = apply(op, *(cast(each, "float32") for each in args))
        return wide if primitive.compares else cast(wide, dtype)
    result = "bool" if primitive.compares else dtype
    if all(known(each) is not None for each in args):
        with np.errstate(all="ignore"):
            return number(primitive.numpy(*map(known, args)), result)
    if (simpler := _simplified(op, args)) is not None:
        return simpler
    return Value.of(op, result, sorted(args, key=_place) if op in _COMMUTING else args)


def _place(value: Value) -> tuple[bool, tuple[int, int]]:
    return value.op == "number", value.digests


def _simplified(op: str, args: Sequence[Value]) -> Value | None:
    first, dtype = args[0], args[0].dtype
    if op == "isnan" and not first.is_float:
        return FALSE
    if op == "not" and first.op == "not":
        return first.args[0]
    if op in ("and", "or") and dtype == "bool":
        neutral = TRUE if op == "and" else FALSE
        rest = [each for each in dict.fromkeys(args) if each is not neutral]
        return rest[0] if len(rest) == 1 else next((e for e in rest if e.op == "number"), None)
    if (chosen := _through_a_choice(op, args)) is not None:
        return chosen
    if op == "power" and (exponent := known(args[1])) is not None:
        return _power(first, float(exponent))
    if op not in _ON_INDICES or "int" not in dtype:
        return None
    if dtype == INDEX:
        return _on_indices(op, *args)
    # A narrow index is computed in 64 bits, wherever that gives the same.
    if all(e.op == "number" or (e.op == "cast" and e.args[0].dtype == INDEX) for e in args):
        wide = apply(op, *(cast(each, INDEX) for each in args))
        if wide.dtype == "bool" or fits(bounds(wide), dtype):
            return wide if wide.dtype == "bool" else cast(wide, dtype)
    return None


def _through_a_choice(op: str, args: Sequence[Value]) -> Value | None:
    """An epilogue keeps a truth value as 1 or 0, and computes with that."""
    choices = [each for each in args if known(each) is None]
    if len(choices) > 1 or choices[0].op != "select":
        return None
    condition, *sides = choices[0].args
    if any(known(side) is None for side in sides):
        return None
    results = (apply(op, *(side if e is choices[0] else e for e in args)) for side in sides)
    return select(condition, *results)


def _power(x: Value, exponent: float) -> Value | None:
    """These are the exponents that torch spells out too."""
    if exponent in (1, 2, 3):
        return x if exponent == 1 else apply("multiply", x, apply("power", x, exponent - 1))
    if exponent in (-0.5, -1, -2):
        return apply("divide", 1, apply("power", x, -exponent))
    if exponent == 0.5:
        return select(apply("equal", x, -np.inf), np.inf, apply("abs", apply("sqrt", x)))
    return None


def _on_indices(op: str, a: Value, b: Value | None = None) -> Value | None:
    if b is None:
        return linear([(a, -1)])
    if op in ("add", "subtract"):
        return linear([(a, 1), (b, 1 if op == "add" else -1)])
    if op == "multiply":
        term, factor = sorted((a, b), key=_place)
        return linear([(term, factor.detail)]) if factor.op == "number" else None
    if op in ("divide", "mod"):
        is_plain = least(bounds(a)[0]) >= 0 and least(bounds(b)[0]) > 0
        return apply(f"floor_{op}", a, b) if is_plain else None
    if op in ("floor_divide", "floor_mod"):
        is_positive = b.op == "number" and least(b.detail) > 0
        return _divided(a, b.detail)[op == "floor_mod"] if is_positive else None
    return _ordered(op, a, b)


def _is_exact(index: Value) -> bool:
    return index.op != "linear" or fits(linear_bounds(*index.linear), INDEX)


def _ordered(op: str, a: Value, b: Value) -> Value | None:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if op in ("minimum", "maximum"):
        is_ordered = is_at_most(a_high, b_low), is_at_most(b_high, a_low)
        return (a if is_ordered[op == "maximum"] else b) if any(is_ordered) else None
    if is_at_most(a_high + (op != "less_equal"), b_low):
        return FALSE if op == "equal" else TRUE
    return FALSE if is_at_most(b_high + (op != "less"), a_low) else None


def _divided(index: Value, divisor: Whole) -> tuple[Value, Value]:
    """Return the quotient and the rest. Whole multiples of the divisor need no division."""
    terms, constant = index.linear if _is_exact(index) else ({index: 1}, 0)
    shares = {term: _multiples(factor, divisor) for term, factor in terms.items()}
    left = {term: factor - shares[term] * divisor for term, factor in terms.items()}
    low, high = linear_bounds(left, constant)
    guess = whole_part(low, divisor)
    for share in (guess, guess - 1):
        if is_at_most(share * divisor, low) and is_at_most(high + 1, (share + 1) * divisor):
            return linear(shares.items(), share), linear(left.items(), constant - share * divisor)
    shares = {term: exact_quotient(factor, divisor) or 0 for term, factor in terms.items()}
    share = exact_quotient(constant, divisor) or 0
    rest = linear(((t, f) for t, f in terms.items() if not shares[t]), constant - share * divisor)
    quotient = Value.of("floor_divide", INDEX, [rest, number(divisor)])
    if rest.op == "mod" and rest.args[1] is number(divisor):
        return linear([*shares.items(), (quotient, 1)], share), _divided(rest.args[0], divisor)[1]
    remainder = Value.of("floor_mod", INDEX, [rest, number(divisor)])
    return linear([*shares.items(), (quotient, 1)], share), remainder


def _multiples(factor: Whole, divisor: Whole) -> Whole:
    return -whole_part(-factor, divisor) if most(factor) < 0 else whole_part(factor, divisor)


def remade(value: Value, args: Sequence[Value]) -> Value:
    """Return the same operation on other arguments."""
    if value.op == "linear":
        return linear(zip(args, value.detail, strict=False), value.detail[-1])
    if value.op == "cast":
        return cast(args[0], value.dtype)
    if value.op == "select":
        return select(*args)
    if value.op == "load":
        return load(value.detail, value.dtype, args[1:], args[0])
    if value.op in PRIMITIVES:
        return apply(value.op, *args)
    return Value.of(value.op, value.dtype, args, value.detail)


def rewritten(
    roots: Sequence[Value], change: Callable[[Value, tuple[Value, ...]], Value | None]
) -> tuple[Value, ...]:
    """`change` gets each value with its new arguments, and gives what replaces it, or None."""
    new: dict[Value, Value] = {}
    for value in in_order(roots):
        args = tuple(new[each] for each in value.args)
        new[value] = change(value, args) or (value if args == value.args else remade(value, args))
    return tuple(new[each] for each in roots)


def substituted(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> tuple[Value, ...]:
    """Replace all at once, so that two axes can swap places."""
    return rewritten(roots, lambda value, _: replacements.get(value))
