"""A tensor, which is either known already or computed at run time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from math import prod
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import relax

from fusetune.core.arrays import DTYPES, Array, as_stored
from fusetune.core.matrix import Matrix
from fusetune.core.provenance import Provenance, joined_names
from fusetune.core.quantization import Quantized
from fusetune.core.region import Whole, are_fixed, current
from fusetune.core.size import Size, most
from fusetune.core.view import Shape
from fusetune.frontends.algebra import bfloat16
from fusetune.frontends.algebra.live import MIXES, Live, follow
from fusetune.frontends.algebra.terms import terms_of_sizes
from fusetune.frontends.algebra.trace import CURRENT, Layer
from fusetune.operators import calls
from fusetune.operators.calls import shape_of
from fusetune.operators.kernels import call_kernel
from fusetune.operators.shapes import broadcast_shapes, kept_by_slice
from fusetune.operators.tables import table_of
from fusetune.tir.sizes import formula, has_known_shape, variable

MOST_ELEMENTS = 2**32
MOST_AXES = 32
_LARGEST_TABLE = 2**26
"""Each call computes what would have more elements at the largest sizes."""

Number: TypeAlias = bool | int | float
"""An int may also be a Size."""


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > MOST_AXES:
        raise ValueError(f"a tensor has {len(shape)} axes, and the limit is {MOST_AXES}")
    if any(size < 0 for size in shape):
        raise ValueError(f"a tensor would have the shape {tuple(shape)}")
    if prod(max(most(size), 1) for size in shape) > MOST_ELEMENTS:
        raise ValueError(f"a tensor of shape {tuple(shape)} has over {MOST_ELEMENTS:,} elements")


class Tensor:
    """`array` holds a constant's values, and is None otherwise. An empty tensor is a constant.

    Over ranges, a length may be a `Size`, and a tensor with such a length is no constant. It may
    still be a `table`, and a scalar may have a `formula`.

    Two facts about integers survive every rearrangement, and save checking them as indices:
    `origin` is a model input's number with the position in it of each element (or with None, where
    it has all the elements), and `below` is a
    bound that the values, none negative, cannot reach.

    A constant's `names` are those of the source's weights that it was computed from. With
    `quantized`, the source holds it as those integers. One that `is_weight` was learnt or measured,
    and must reach its kernel as an operand: an operator's attributes are in the records.

    A tensor of bfloat16 is only ever an input or an output, and is uint16 to Relax.
    """

    origin: tuple[int, Array | None] | None = None
    below: int | None = None
    is_layer_result = False
    is_weight = False
    names: tuple[str, ...] = ()
    quantized: Quantized | None = None
    matrix: Matrix | None = None
    """Its packed form, if the source holds it in one."""

    def __init__(self, value: Any) -> None:
        """Take a Relax value, or anything that NumPy makes an array of."""
        self.array: Array | None = None
        self.shape: Shape
        if not isinstance(value, tvm.ir.Expr) and (array := np.asarray(value)).dtype == object:
            value = _of_sizes(array)
        if not isinstance(value, tvm.ir.Expr):
            self.array = np.asarray(value)
            self.shape, self.dtype = self.array.shape, self.array.dtype.name
        elif not has_known_shape(value.ty):
            raise ValueError("the shape of its result is known only at run time")
        else:
            self.shape, self.dtype = shape_of(value), str(value.ty.dtype)
            if 0 not in self.shape:
                self.expr = value
            elif are_fixed(*self.shape):
                self.array = np.zeros(self.shape, self.dtype)
            else:
                nothing = Tensor(
                    np.zeros([n if are_fixed(n) else 1 for n in self.shape], self.dtype)
                )
                self.expr = CURRENT.get().bind(calls.broadcast(nothing.expr, self.shape))
        check_shape(self.shape)

    @cached_property
    def expr(self) -> Any:
        if self.dtype not in DTYPES:
            raise ValueError(f"tensors of {self.dtype} are not supported")
        # relax.const would narrow a 64-bit array to 32 bits.
        constant = relax.const(tvm.runtime.tensor(as_stored(np.asarray(self.array, order="C"))))
        if self.names or self.quantized or self.is_weight:
            own = Provenance(self.names, self.quantized, self.matrix, self.is_weight)
            CURRENT.get().provenance[constant] = own
        return constant

    @cached_property
    def table(self) -> Array | None:
        """Its values at the largest sizes, if others have a corner of those. See tables.py."""
        if self.array is not None or not current().box:
            return self.array
        if (found := table_of(self.expr, CURRENT.get().bindings.get)) is None:
            return None
        known = CURRENT.get().provenance.get(found.constant, Provenance())
        self.names, self.is_weight = known.names, known.is_weight
        return found.values

    @property
    def formulas(self) -> list[Whole] | None:
        """Its elements as whole numbers, if the sizes alone give them."""
        if self.array is not None:
            return [int(each) for each in self.array.flat]
        own = terms_of_sizes(self.expr)
        return own and [current().canonical(formula(each)) for each in own]

    @property
    def formula(self) -> Whole | None:
        """That of a scalar."""
        return own[0] if self.size == 1 and (own := self.formulas) else None

    @property
    def is_of_inputs(self) -> bool:
        """Whether it depends on more than constants and the sizes, as far as is known."""
        return self.table is None and self.expr not in CURRENT.get().of_sizes

    def named(self, *names: str) -> Tensor:
        """Give a new constant the names of the weights that it stands for."""
        self.names, self.is_weight = names, self.is_weight or bool(names)
        return self

    def as_weight(self) -> Tensor:
        """Return the same values. If they are constant, they are a weight, even with no names."""
        if self.array is None or self.is_weight:
            return self
        twin = derived(self.array, [self])
        twin.is_weight = True
        return twin

    @property
    def live(self) -> Live | None:
        """The axis whose length depends on the inputs' values, if there is one."""
        trace = CURRENT.get(None)
        return trace.live.get(self.expr) if trace and trace.live and self.array is None else None

    @property
    def narrow(self) -> Tensor | None:
        """The same values in half precision, if they outlive the call in that."""
        trace = CURRENT.get()
        if self.array is not None or not (own := trace.narrow.get(trace.under_reshapes(self.expr))):
            return None
        result: Tensor = own.reshape(self.shape)
        result.dtype = own.dtype
        return result

    def relabelled(self, live: Live | None) -> Tensor:
        """Return the same elements with another live axis, or with none."""
        if live is self.live:
            return self
        trace = CURRENT.get()
        result = Tensor(trace.bind(calls.reshaped(self.expr, self.shape)))
        result.dtype, result.below = self.dtype, self.below
        if live:
            trace.live[result.expr] = live
        return result

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def axis(self, axis: int, extra: int = 0) -> int:
        """Count `axis` from the front, as if the tensor had `extra` more axes."""
        rank = self.rank + extra
        if not -rank <= operator.index(axis) < rank:
            raise ValueError(f"there is no axis {axis} in a tensor with {rank} axes")
        return axis % rank

    def like(self, value: Tensor | Number) -> Tensor:
        """Make a number a constant of this tensor's type."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Size):
            return Tensor(value).astype(self.dtype)
        with np.errstate(over="ignore"):
            return Tensor(np.asarray(value).astype(self.dtype))

    def rearranged(
        self, numpy: Callable[[Array], Array], op: Callable[[Any], Any], *numbers: Whole
    ) -> Tensor:
        """Apply an operator that only moves elements, given for NumPy and for Relax.

        NumPy's serves only if the `numbers` that it takes are all fixed.
        """
        is_fixed = are_fixed(*self.shape, *numbers)
        if self.array is not None and is_fixed:
            result = derived(numpy(self.array), [self])
            result.quantized = self.quantized and self.quantized.rearranged(numpy)
            return result
        result = emit(op(self.expr))
        if not is_fixed and are_fixed(*result.shape) and result.table is not None:
            return tabled(result.table, result.shape, [result])
        if self.origin and self.origin[1] is not None and is_fixed:
            result.origin = self.origin[0], numpy(self.origin[1])
        result.below = self.below
        return result

    def _with_all_elements(self, result: Tensor) -> Tensor:
        if self.origin and result.origin is None and result.size:
            result.origin = self.origin
        return result

    def astype(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        if self.array is not None or (self.table is not None and dtype != "bfloat16" != self.dtype):
            with np.errstate(all="ignore"):
                return tabled(np.asarray(self.table).astype(dtype), self.shape, [self])
        if dtype not in DTYPES:
            raise ValueError(f"tensors of {dtype} are not supported")
        if (narrow := self.narrow) and narrow.dtype == dtype:
            return narrow
        if self.dtype == "bfloat16":
            wide = emit_kernel(bfloat16.WIDENING, bfloat16.widen, self, is_elementwise=True)
            return wide.astype(dtype)
        if dtype == "bfloat16":
            wide = self.astype("float32")
            result = emit_kernel(bfloat16.NARROWING, bfloat16.narrow, wide, is_elementwise=True)
            result.dtype = dtype
            return result
        result = emit(relax.op.astype(self.expr, dtype))
        if "int" in dtype and np.can_cast(self.dtype, dtype):
            result.origin, result.below = self.origin, 2 if self.dtype == "bool" else self.below
        return result

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """One size may be -1."""
        sizes, rest, region = list(map(_whole, shape)), -prod(shape), current()
        if sizes.count(-1) == 1 and rest > 0:
            sizes[sizes.index(-1)] = region.length(self.size // rest)
        if not region.is_always(operator.eq, prod(sizes), self.size) or any(n < 0 for n in sizes):
            raise ValueError(f"a tensor of shape {self.shape} cannot take the shape {tuple(shape)}")
        if tuple(sizes) == self.shape:
            return self
        if 0 in sizes and not are_fixed(*sizes, *self.shape):
            return zeros(sizes, self.dtype)
        moved = self.rearranged(
            lambda a: a.reshape(sizes), lambda x: calls.reshaped(x, sizes), *sizes
        )
        return self._with_all_elements(moved)

    def permute(self, order: Sequence[int]) -> Tensor:
        axes = [self.axis(each) for each in order]
        if sorted(axes) != list(range(self.rank)):
            raise ValueError(f"{list(order)} is not an order of {self.rank} axes")
        if axes == sorted(axes):
            return self
        moved = self.rearranged(
            lambda a: a.transpose(axes), lambda x: relax.op.permute_dims(x, axes)
        )
        return self._with_all_elements(moved)

    def move(self, source: int, target: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(self.axis(target), order.pop(self.axis(source)))
        return self.permute(order)

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        sizes = tuple(map(_whole, shape))
        check_shape(sizes)
        if broadcast_shapes(self.shape, sizes) != sizes:
            raise ValueError(f"a tensor of shape {self.shape} cannot be broadcast to {sizes}")
        if sizes == self.shape:
            return self
        moved = self.rearranged(
            lambda a: np.broadcast_to(a, sizes), lambda x: calls.broadcast(x, sizes), *sizes
        )
        return self._with_all_elements(moved)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """The bounds mean what they do in Python."""
        axis = self.axis(axis)
        length = self.shape[axis]
        if self.live and self.live.axis == axis:
            return self._live_start(self.live, start, stop, step)
        return self.part(axis, *kept_by_slice(length, start, stop, step), step)

    def part(self, axis: int, first: Whole, count: Whole, step: int = 1) -> Tensor:
        """Take `count` indices, which all lie inside the axis."""
        length, count = self.shape[axis], _whole(count)
        step = 1 if count == 1 else operator.index(step)
        if count == length and step == 1:
            return self
        if count == 0:
            return zeros((*self.shape[:axis], 0, *self.shape[axis + 1 :]), self.dtype)
        last = first + (count - 1) * step
        if not are_fixed(length, first, count):
            low = first if step > 0 else last
            kept = self.rearranged(
                np.asarray, lambda x: calls.sliced(x, axis, low, count, abs(step)), first, count
            )
            return (
                kept
                if step > 0
                else kept.rearranged(lambda a: np.flip(a, axis), lambda x: relax.op.flip(x, axis))
            )
        end = last + (1 if step > 0 else -1)
        end = end if end >= 0 else -length - 1
        return self.rearranged(
            lambda a: a[(*[np.s_[:]] * axis, np.s_[first:end:step])],
            lambda x: relax.op.strided_slice(x, [axis], [first], [end], [step]),
        )

    def _live_start(self, live: Live, start: int | None, stop: int | None, step: int) -> Tensor:
        """Of a live axis, only the first entries are at a known place."""
        if start or step != 1 or (stop or 0) < 0:
            raise ValueError(MIXES)
        if stop is None or stop >= self.shape[live.axis]:
            return self
        kept = self.relabelled(None).slice(live.axis, 0, stop and max(stop, 2))
        count = combine(np.minimum, relax.op.minimum, live.count, stop)
        return kept.relabelled(Live(live.axis, count)) if stop else kept

    def __add__(self, other: Tensor | Number) -> Tensor:
        for result, bias in ((self, other), (other, self)):
            if not (isinstance(result, Tensor) and isinstance(bias, Tensor)):
                continue
            if result.is_layer_result and bias.array is not None and bias.size in bias.shape:
                CURRENT.get().layers.append(Layer(bias.array, bias.expr, None))
        return combine(np.add, relax.op.add, self, other)

    def __sub__(self, other: Tensor | Number) -> Tensor:
        return combine(np.subtract, relax.op.subtract, self, other)

    def __mul__(self, other: Tensor | Number) -> Tensor:
        return combine(np.multiply, relax.op.multiply, self, other)

    def __truediv__(self, other: Tensor | Number) -> Tensor:
        if not self.is_float:
            raise ValueError(f"it is not defined for {self.dtype}")
        return combine(np.divide, relax.op.divide, self, other)

    def __neg__(self) -> Tensor:
        return combine(np.negative, relax.op.negative, self)


@dataclass(frozen=True)
class Requirement:
    """Each of the integer `values` must lie in [low, high). `subject` says what they are."""

    values: Tensor
    low: int
    high: int
    subject: str


def derived(array: Array, sources: Sequence[Tensor]) -> Tensor:
    """Return a constant that was computed from others."""
    result = Tensor(array)
    result.names = joined_names(each.names for each in sources)
    result.is_weight = any(each.is_weight for each in sources)
    return result


def tabled(values: Array, shape: Sequence[Whole], sources: Sequence[Tensor] = ()) -> Tensor:
    """Return the tensor with that `table`. It is a constant if its shape is fixed."""
    x = derived(values.reshape([1] * (len(shape) - values.ndim) + [*values.shape]), sources)
    for axis, length in enumerate(shape):
        if x.shape[axis] != 1:
            x = x.part(axis, 0, length)
    return x.broadcast(shape)


def zeros(shape: Sequence[Whole], dtype: Any) -> Tensor:
    return Tensor(np.zeros((), dtype)).broadcast(shape)


def iota(count: Whole, dtype: str = "int64") -> Tensor:
    """Return 0, 1 and so on."""
    check_shape([count])
    return tabled(np.arange(current().largest(count)).astype(dtype), [count])


def _whole(number: Any) -> Whole:
    return current().length(number) if isinstance(number, Size) else operator.index(number)


def _of_sizes(numbers: Array) -> Any:
    own = [current().canonical(each) for each in numbers.flat]
    if are_fixed(*own):
        return np.array(own).reshape(numbers.shape)
    trace = CURRENT.get()
    listed = trace.bind(relax.op.shape_to_tensor(relax.ShapeExpr(list(map(variable, own)))))
    return trace.bind(calls.reshaped(listed, numbers.shape))


def emit(call: Any, *, is_elementwise: bool = False) -> Tensor:
    return Tensor(_bind(call, is_elementwise))


def _bind(call: Any, is_elementwise: bool = False) -> Any:
    """Operands with live axes must agree on their lengths, which only a call can tell."""
    trace = CURRENT.get()
    var = trace.bind(call)
    if trace.live and isinstance(call, tvm.ir.Call):
        for live in follow(call, var, trace.live, is_elementwise):
            first = trace.live.setdefault(var, live)
            if live.count is not first.count:
                subject = f"the differences in length between the operands of {trace.label}"
                trace.requirements.append(Requirement(live.count - first.count, 0, 1, subject))
    return var


def layer_result(result: Tensor, weights: Tensor, channels: int) -> Tensor:
    """Note a layer's weights, if they are constant, with their axis of output channels."""
    if weights.array is not None and result.array is None:
        CURRENT.get().layers.append(Layer(weights.array, weights.expr, channels))
        result.is_layer_result = True
    return result


def emit_several(call: Any) -> list[Tensor]:
    var = _bind(call)
    return [emit(relax.TupleGetItem(var, i)) for i in range(len(var.ty.fields))]


def emit_kernel(
    name: str,
    define: Callable[..., Any],
    *operands: Tensor,
    is_elementwise: bool = False,
    **attrs: Any,
) -> Tensor:
    """Emit an operator that Relax lacks, as the tensor expression `define(*operands, **attrs)`."""
    exprs, builder = [each.expr for each in operands], CURRENT.get().builder
    call = call_kernel(builder, name, partial(define, **attrs), exprs, attrs)
    return emit(call, is_elementwise=is_elementwise)


def arrays_of(tensors: Sequence[Tensor]) -> list[Array] | None:
    """Return the tensors' values, if all are constants."""
    arrays = [each.array for each in tensors if each.array is not None]
    return arrays if len(arrays) == len(tensors) else None


def tables_of(tensors: Sequence[Tensor], whole: Container[int] = ()) -> list[Array] | None:
    """Return their tables, if all have one and it is worth storing what they broadcast to.

    Along the axes in `whole`, which count from the end, they have their full lengths.
    """
    tables = []
    for x in tensors:
        if (values := x.table) is None:
            return None
        own = zip(range(-x.rank, 0), values.shape, x.shape, strict=True)
        shape = [current().largest(length) if axis in whole else n for axis, n, length in own]
        tables.append(values if x.array is not None else np.broadcast_to(values, shape))
    lengths = zip_longest(*(reversed(each.shape) for each in tables), fillvalue=1)
    is_stored = prod(map(max, lengths)) <= _LARGEST_TABLE or arrays_of(tensors)
    return tables if is_stored else None


def combine(
    numpy: Callable[..., Any], op: Callable[..., Any], first: Tensor, *rest: Tensor | Number
) -> Tensor:
    """Apply an elementwise operator to operands of one type, broadcasting them."""
    tensors = [first, *map(first.like, rest)]
    if len(dtypes := dict.fromkeys(each.dtype for each in tensors)) > 1:
        raise ValueError(f"its operands have different types: {' and '.join(dtypes)}")
    check_shape(shape := broadcast_shapes(*(each.shape for each in tensors)))
    if (arrays := tables_of(tensors)) is None:
        return emit(op(*(each.expr for each in tensors)))
    with np.errstate(all="ignore"):
        result = np.asarray(numpy(*arrays))
    typed = result if result.dtype == bool else result.astype(first.dtype, copy=False)
    return tabled(typed, shape, tensors)
