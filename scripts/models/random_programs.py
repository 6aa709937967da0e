"""Tensor programs drawn at random, each as an ONNX model and as a function of NumPy in float64.

The tests compare the two, and the cost model that ships has learnt from larger ones.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod, sqrt
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fusetune.core.arrays import Array
from fusetune.core.size import Range, Size, at, least, most

Shape = tuple[Any, ...]

_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Atan": np.arctan,
}
_OF_POSITIVES = {"Sqrt": np.sqrt, "Log": np.log, "Reciprocal": np.reciprocal}
_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": np.sum,
    "Mean": np.mean,
    "Max": np.max,
    "Min": np.min,
}


@dataclass(frozen=True)
class Tensor:
    """One that `is_exact` has the same bits in float32 as in float64, so it can be compared."""

    name: str
    shape: Shape
    is_exact: bool = False


class RandomProgram:
    """No tensor that it describes has more than `points` elements. One axis may be `ranged`."""

    def __init__(self, seed: int, points: int, ranged: Range | None = None) -> None:
        self._rng, self._points, self._ranged = random.Random(seed), points, ranged
        self._dtype = self._rng.choice(["float32"] * 5 + ["float64"])
        self._nodes: list[onnx.NodeProto] = []
        self._steps: list[tuple[str, Callable[..., Array], Sequence[str]]] = []
        self._inputs: dict[str, tuple[Shape, Any]] = {}
        """Each has a shape, and for integers the end of their range."""
        self._constants: dict[str, Array] = {}
        self._values = [self._input(self._first_shape())]
        moves = [self._unary, self._binary, self._binary, self._reduce, self._reduce, self._outer]
        moves += [self._stencil, self._move_axes, self._product, self._normalise, self._choose]
        moves += [
            self._scan,
            self._gather,
            self._scatter,
            self._pad,
            self._arg_extremum,
            self._wrap,
        ]
        for _ in range(self._rng.randint(1, 7)):
            x = self._rng.choice(self._values[-2:] + self._values[-1:] * 3)
            self._values.append(self._rng.choice(moves)(x) if x.shape else self._unary(x))
        read = {name for _, _, names in self._steps for name in names}
        self.outputs = list(dict.fromkeys(x.name for x in self._values[1:] if x.name not in read))

    @property
    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(np.dtype("int64" if end else self._dtype)),
                ["n" if isinstance(each, Size) else each for each in shape],
            )
            for name, (shape, end) in self._inputs.items()
        ]
        constants = [numpy_helper.from_array(x, name) for name, x in self._constants.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self._nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])

    def draw(self, rng: np.random.Generator, n: int = 0) -> dict[str, Array]:
        inputs = {}
        for name, own in self._inputs.items():
            shape, end = at(own, {"n": n})
            floats = rng.standard_normal(shape).astype(self._dtype)
            inputs[name] = rng.integers(-end, end, shape) if end else np.asarray(floats)
        return inputs

    def reference(self, inputs: Mapping[str, Array]) -> list[Array]:
        given = {**self._constants, **inputs}
        values = {n: x.astype("float64") if x.dtype.kind == "f" else x for n, x in given.items()}
        with np.errstate(all="ignore"):
            for name, function, names in self._steps:
                values[name] = np.asarray(function(*(values[each] for each in names)))
        return [values[name] for name in self.outputs]

    # The graph

    def _length(self, room: float) -> int:
        """Often ragged, sometimes a power of two, and sometimes very short."""
        length = int(max(room, 2) ** self._rng.uniform(0.25, 1))
        rounded = 1 << max(length.bit_length() - 1, 0)
        return self._rng.choice([length, length, rounded, self._rng.randint(1, 5)])

    def _first_shape(self) -> Shape:
        shape: list[Any] = [self._ranged.size] if self._ranged else []
        room, rank = (
            self._points ** self._rng.uniform(0.55, 1),
            self._rng.choice([1, 2, 2, 2, 3, 3, 4]),
        )
        while len(shape) < rank:
            left = room / most(prod(shape))
            shape.append(self._length(left**0.7) if len(shape) < rank - 1 else max(int(left), 1))
        self._rng.shuffle(shape)
        return tuple(shape)

    def _room(self, shape: Shape) -> float:
        return self._points / prod(map(most, shape))

    def _input(self, shape: Shape, end: Any = None) -> Tensor:
        name = f"x{len(self._inputs)}"
        self._inputs[name] = shape, end
        return Tensor(name, shape, is_exact=True)

    def _like(self, shape: Shape, share: float = 0.7) -> Tensor:
        """Return a new input that broadcasts to `shape`."""
        is_plain = (isinstance(n, int) or (self._ranged and n == self._ranged.size) for n in shape)
        kept = (plain and self._rng.random() < share for plain in is_plain)
        return self._input(tuple(n if own else 1 for n, own in zip(shape, kept, strict=True)))

    def _constant(self, values: Any) -> Tensor:
        name, is_float = f"c{len(self._constants)}", isinstance(values, float)
        self._constants[name] = np.array(values, self._dtype if is_float else "int64")
        return Tensor(name, ())

    def _node(
        self,
        op: str,
        function: Callable[..., Array],
        shape: Sequence[Any],
        *args: Any,
        **attributes: Any,
    ) -> Tensor:
        """An argument that is no Tensor becomes a constant."""
        tensors = [each if isinstance(each, Tensor) else self._constant(each) for each in args]
        name, names = f"v{len(self._nodes)}", [each.name for each in tensors]
        self._nodes.append(helper.make_node(op, names, [name], **attributes))
        self._steps.append((name, function, names))
        is_view = op in ("Slice", "Transpose", "Unsqueeze", "Gather", "Neg", "Abs")
        return Tensor(name, tuple(shape), is_view and tensors[0].is_exact)

    def _map(self, op: str, x: Tensor, other: Any) -> Tensor:
        shapes = zip(x.shape, getattr(other, "shape", x.shape), strict=True)
        return self._node(op, _BINARY[op], [a if b == 1 else b for a, b in shapes], x, other)

    def _square(self, x: Tensor) -> Tensor:
        return self._map("Mul", x, x)

    def _axis(self, x: Tensor) -> int:
        return self._rng.choice([*range(len(x.shape)), len(x.shape) - 1])

    def _total(self, x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
        op = self._rng.choice(["Sum", *_REDUCTIONS])
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
        function = partial(_REDUCTIONS[op], axis=tuple(axes), keepdims=keep)
        total = self._node(
            f"Reduce{op}", lambda x, _: function(x), shape, x, axes, keepdims=int(keep)
        )
        count = most(prod(x.shape[axis] for axis in axes))
        return self._map("Mul", total, 1 / count) if op == "Sum" else total

    def _slice(self, x: Tensor, axis: int, start: int, cut: int, step: int = 1) -> Tensor:
        """Leave out `start` elements at the front, and `cut` at the end."""
        kept = (slice(None),) * axis + (slice(start, -cut or None, step),)
        shape = _with(x.shape, axis, (x.shape[axis] - start - cut + step - 1) // step)
        return self._node(
            "Slice", lambda x, *_: x[kept], shape, x, [start], [-cut or 2**62], [axis], [step]
        )

    # The moves

    def _unary(self, x: Tensor) -> Tensor:
        op = self._rng.choice([*_UNARY, *_OF_POSITIVES, "Exp", "Pow"])
        if op in _UNARY:
            return self._node(op, _UNARY[op], x.shape, x)
        positive = self._map("Add", self._node("Abs", np.abs, x.shape, x), 0.5)
        if op == "Exp":
            return self._node(
                op, np.exp, x.shape, self._node("Neg", np.negative, x.shape, positive)
            )
        if op == "Pow":
            return self._node(op, np.power, x.shape, positive, self._rng.choice([-0.5, 0.7, 1.5]))
        return self._node(op, _OF_POSITIVES[op], x.shape, positive)

    def _binary(self, x: Tensor) -> Tensor:
        earlier = [each for each in (*self._values, x) if each.shape == x.shape]
        other = self._rng.choice(earlier) if self._rng.random() < 0.4 else self._like(x.shape)
        return self._map(self._rng.choice([*_BINARY]) if other is not x else "Mul", x, other)

    def _reduce(self, x: Tensor) -> Tensor:
        axes = sorted({self._axis(x) for _ in range(self._rng.choice([1, 1, 2]))})
        return self._total(x, axes, self._rng.random() < 0.3)

    def _normalise(self, x: Tensor) -> Tensor:
        axis = self._axis(x)
        if self._rng.random() < 0.6:
            return self._map("Sub", self._map("Mul", x, 3.0), self._total(x, [axis], True))

        def softmax(x: Array) -> Array:
            terms = np.exp(x - x.max(axis, keepdims=True))
            return np.asarray(terms / terms.sum(axis, keepdims=True))

        return self._node("Softmax", softmax, x.shape, x, axis=axis)

    def _outer(self, x: Tensor) -> Tensor:
        """Hold each part of `x` against each of another tensor, as distances do."""
        axis, length = self._rng.randrange(len(x.shape) + 1), self._length(self._room(x.shape))
        spread = (*x.shape[:axis], 1, *x.shape[axis:])
        own = self._node("Unsqueeze", lambda x, _: np.expand_dims(x, axis), spread, x, [axis])
        pairs = self._map(self._rng.choice([*_BINARY]), own, self._like_along(spread, axis, length))
        pairs = self._rng.choice([self._unary, self._binary, self._square])(pairs)
        return self._total(pairs, [self._axis(pairs)], False)

    def _like_along(self, shape: Shape, axis: int, length: int) -> Tensor:
        other = self._like(shape, 0.5)
        self._inputs[other.name] = (own := _with(other.shape, axis, length)), None
        return Tensor(other.name, own)

    def _product(self, x: Tensor) -> Tensor:
        if not isinstance(depth := x.shape[-1], int):
            return self._binary(x)
        right = self._input((depth, columns := self._length(4 * self._room(x.shape))))
        product = self._node("MatMul", np.matmul, (*x.shape[:-1], columns), x, right)
        return self._map("Mul", product, 1 / sqrt(depth))

    def _stencil(self, x: Tensor) -> Tensor:
        axis, reach, step = (
            self._axis(x),
            self._rng.randint(1, 3),
            self._rng.choice([1, 1, 1, 2, 3, 7]),
        )
        if least(x.shape[axis]) <= reach:
            return self._unary(x)
        taps = [self._slice(x, axis, n, reach - n, step) for n in range(reach + 1)]
        for tap in taps[1:]:
            taps[0] = self._map(self._rng.choice(["Add", "Sub", "Max"]), taps[0], tap)
        return taps[0]

    def _move_axes(self, x: Tensor) -> Tensor:
        axis, order = self._axis(x), self._rng.sample(range(len(x.shape)), len(x.shape))
        if self._rng.random() < 0.25:
            flip = partial(np.flip, axis=axis)
            x = self._node(
                "Slice", lambda x, *_: flip(x), x.shape, x, [-1], [-(2**62)], [axis], [-1]
            )
        shape = [x.shape[each] for each in order]
        x = self._node("Transpose", partial(np.transpose, axes=order), shape, x, perm=order)
        if len(shape) > 1 and self._rng.random() < 0.4:
            wanted = [*[0] * (len(shape) - 2), -1]
            merged = (*shape[:-2], shape[-2] * shape[-1])
            return self._node(
                "Reshape", lambda x, _: x.reshape(*x.shape[:-2], -1), merged, x, wanted
            )
        return x

    def _choose(self, x: Tensor) -> Tensor:
        compared = x if x.is_exact else self._like(x.shape)
        test = self._node("Less", np.less, compared.shape, compared, self._like(x.shape))
        return self._node("Where", np.where, x.shape, test, self._map("Mul", x, 0.5), x)

    def _scan(self, x: Tensor) -> Tensor:
        axis = self._axis(x)
        total = self._node("CumSum", lambda x, _: x.cumsum(axis), x.shape, x, axis)
        return self._map("Mul", total, 1 / most(x.shape[axis]))

    def _gather(self, x: Tensor) -> Tensor:
        axis = self._axis(x)
        count = self._length(min(self._room(x.shape), 4) * most(x.shape[axis]))
        places, take = self._input((count,), x.shape[axis]), partial(np.take, axis=axis)
        return self._node("Gather", take, _with(x.shape, axis, count), x, places, axis=axis)

    def _scatter(self, x: Tensor) -> Tensor:
        """Combine the rows of `x` into a table."""
        if not all(isinstance(each, int) for each in x.shape):
            return self._gather(x)
        length, op = self._length(x.shape[0]), self._rng.choice(["add", "add", "max"])
        table, places = self._input((length, *x.shape[1:])), self._input((x.shape[0], 1), length)

        def scatter(table: Array, places: Array, x: Array) -> Array:
            (np.add if op == "add" else np.maximum).at(result := table.copy(), places[:, 0], x)
            return result

        result = self._node("ScatterND", scatter, table.shape, table, places, x, reduction=op)
        return (
            self._map("Mul", result, sqrt(length / (length + x.shape[0])))
            if op == "add"
            else result
        )

    def _pad(self, x: Tensor) -> Tensor:
        axis, widths = self._axis(x), [self._rng.randint(0, 2), self._rng.randint(1, 3)]
        pairs = [widths if each == axis else (0, 0) for each in range(len(x.shape))]
        shape = _with(x.shape, axis, x.shape[axis] + sum(widths))
        is_long = isinstance(x.shape[axis], int) and x.shape[axis] > max(widths)
        mode: Any = self._rng.choice(["constant", "edge", "reflect", "wrap"][: 4 if is_long else 1])
        padded = partial(np.pad, pad_width=pairs, mode=mode)
        return self._node("Pad", lambda x, *_: padded(x), shape, x, widths, 0.0, [axis], mode=mode)

    def _cast(self, x: Tensor, dtype: str) -> Tensor:
        to, own = (
            helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
            dtype.replace("float32", "float64"),
        )
        return self._node("Cast", lambda x: x.astype(own), x.shape, x, to=to)

    def _arg_extremum(self, x: Tensor) -> Tensor:
        axis, op = self._axis(x), self._rng.choice(["ArgMax", "ArgMin"])
        own = x if x.is_exact else self._like(x.shape, 1)
        function = partial(getattr(np, op.lower()), axis=axis, keepdims=True)
        places = self._node(op, function, _with(own.shape, axis, 1), own, axis=axis)
        return self._map(
            "Add", x, self._map("Mul", self._cast(places, self._dtype), 1 / most(x.shape[axis]))
        )

    def _wrap(self, x: Tensor) -> Tensor:
        """Add what integers of some width make of a new input. The narrow ones overflow."""
        dtype = self._rng.choice(["int8", "uint8", "int16", "int32", "int64"])
        given = self._like(x.shape)
        self._inputs[given.name] = given.shape, 200
        whole, divisor = self._cast(given, dtype), self._cast(self._constant(7), dtype)
        mixed = self._map("Sub", self._map("Mul", whole, whole), whole)
        rest = self._node("Mod", np.mod, given.shape, mixed, divisor)
        return self._map("Add", x, self._cast(rest, self._dtype))


def _with(shape: Shape, axis: int, length: Any) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
