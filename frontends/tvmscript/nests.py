"""Computes a TIR expression for all the iterations of its loops at once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import te, tirx

from fusetune.core.arrays import Array
from fusetune.core.region import are_fixed, maximum, minimum
from fusetune.core.size import most
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.indexing import positions
from fusetune.frontends.algebra.layers.activations import relu
from fusetune.frontends.algebra.layers.convolutions import convolve
from fusetune.frontends.algebra.layers.windows import Window
from fusetune.frontends.algebra.products import Labelled, arranged, contract
from fusetune.frontends.algebra.reductions import identity
from fusetune.frontends.algebra.shapes import pad
from fusetune.frontends.algebra.tensor import Tensor, emit
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.frontends.tvmscript.indices import Affine, Index, Listed
from fusetune.frontends.tvmscript.statements import Expr, OpaqueError, Store, loads, variables
from fusetune.operators.kernels import call_function
from fusetune.tir.search import branches_of, callee_of, operands_of
from fusetune.tir.sizes import formula, is_of_sizes, sizes_in, variable


def _maximum(a: Tensor, b: Tensor) -> Tensor:
    return relu(a) if b.array is not None and not b.rank and not b.array else el.maximum(a, b)


BINARY: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: el.divide,
    tirx.Mod: el.fmod,
    tirx.FloorDiv: el.floor_divide,
    tirx.FloorMod: el.remainder,
    tirx.Min: el.minimum,
    tirx.Max: _maximum,
    tirx.EQ: el.equal,
    tirx.NE: el.not_equal,
    tirx.LT: el.less,
    tirx.LE: el.less_equal,
    tirx.GT: el.greater,
    tirx.GE: el.greater_equal,
    tirx.And: el.both,
    tirx.Or: el.either,
}
REDUCERS = {"sum": tirx.Add, "prod": tirx.Mul, "max": tirx.Max, "min": tirx.Min}
_CALLS: dict[str, Callable[..., Tensor]] = {
    **el.FUNCTIONS,
    "fabs": el.absolute,
    "rsqrt": el.rsqrt,
    "pow": el.power,
}


@dataclass(frozen=True)
class _Read:
    """`indices` has each axis's index in every iteration."""

    tensor: Tensor
    indices: Sequence[Index]


@dataclass(frozen=True)
class Nest:
    """A value has one axis for each loop of `store`, of size 1 if it does not depend on that loop.

    A loop's label is its position. `active` marks the iterations in which a branch is taken.
    """

    store: Store
    buffers: Mapping[Expr, Tensor]
    active: Any = np.True_

    @property
    def extents(self) -> list[int]:
        return list(self.store.loops.values())

    def value(self, expr: Expr) -> Tensor:
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return Tensor(np.array(expr.value, str(expr.ty.dtype)))
        if isinstance(expr, tvm.ir.Var) and expr in self.store.loops:
            return positions(self.extents)[list(self.store.loops).index(expr)].astype(
                str(expr.ty.dtype)
            )
        if isinstance(expr, tvm.ir.Var) and is_of_sizes(expr):
            return Tensor(formula(expr))
        if read := self._read(expr):
            return self._spread(_looked_up(read, {}))
        if isinstance(expr, tirx.Cast):
            return self.value(expr.value).astype(str(expr.ty.dtype))
        if isinstance(expr, tirx.Not):
            return el.invert(self.value(expr.a))
        if type(expr) in BINARY:
            return BINARY[type(expr)](self.value(expr.a), self.value(expr.b))
        if branches := branches_of(expr):
            condition, (then, otherwise) = self.value(branches[0]), self._sides(branches[0])
            return el.where(condition, then.value(branches[1]), otherwise.value(branches[2]))
        if function := _CALLS.get(callee_of(expr)):
            return function(*map(self.value, expr.args))
        raise OpaqueError

    def computed(self, expr: Expr) -> Tensor:
        """Return its `value`, or a kernel of its own where operators do not express it."""
        try:
            return self.value(expr)
        except OpaqueError:
            return self.as_written(expr)

    def _sides(self, condition: Expr) -> list[Nest]:
        """Return the nest in each branch."""
        if loads(condition):
            return [self, self]
        if (truths := self.value(condition).array) is None:
            # Its reads are padded, and the iterations in which they count are not known.
            return [replace(self, active=np.False_)] * 2
        return [replace(self, active=self.active & each) for each in (truths, ~truths)]

    def is_no_larger(self, expr: Expr) -> bool:
        """Tell whether it has no more values than a buffer that it reads, and gathers none."""
        reads = loads(expr)
        if any(loads(list(each.indices)) or each.source not in self.buffers for each in reads):
            return False
        count = prod(self.store.loops.get(each, 1) for each in variables(expr))
        return most(count) <= max(
            (most(self.buffers[each.source].size) for each in reads), default=1
        )

    def as_written(self, expr: Expr, op: str = "", summed: Sequence[int] = ()) -> Tensor:
        """Return a kernel that computes it in all iterations, with `op` over `summed` loops."""
        self._require_inside(expr)
        sources = list(dict.fromkeys(each.source for each in loads(expr)))
        if not all(each in self.buffers for each in sources):
            raise OpaqueError
        shapes = [self.store.place(each, ())[1] for each in sources]
        tensors = [
            te.placeholder([*map(variable, n)], str(x.ty.dtype))
            for n, x in zip(shapes, sources, strict=True)
        ]
        steps = {loop: te.reduce_axis((0, variable(self.extents[loop]))) for loop in summed}

        def read(load: Expr) -> Expr:
            return tensors[sources.index(load.source)](
                *self.store.place(load.source, load.indices)[0]
            )

        def element(*at: Expr) -> Expr:
            own = (steps[n].var if n in steps else index for n, index in enumerate(at))
            names = {
                v: i.astype(str(v.ty.dtype)) for v, i in zip(self.store.loops, own, strict=True)
            }
            term = tvm_ffi.structural_map(expr, (tvm.ir.TensorLoad, read))
            term = tvm_ffi.structural_map(term, (tvm.ir.Var, lambda var: names.get(var, var)))
            if not steps:
                return term
            start = tirx.const(identity(op, str(expr.ty.dtype)), str(expr.ty.dtype))
            reducer = te.comm_reducer(lambda a, b: REDUCERS[op](a, b), lambda _: start)
            return reducer(term, axis=[*steps.values()])

        shape = [variable(1 if loop in steps else n) for loop, n in enumerate(self.extents)]
        function = te.create_prim_func([*tensors, te.compute(shape, element)], "int64")
        operands = [self.buffers[each].expr for each in sources]
        return emit(call_function(CURRENT.get().builder, "tir", function, operands))

    def _require_inside(self, expr: Expr) -> None:
        """Raise the error of a read outside its buffer, wherever that can be told."""
        with suppress(OpaqueError):
            if self._read(expr):
                return
        if branches := branches_of(expr):
            for nest, each in zip([self, *self._sides(branches[0])], branches, strict=True):
                nest._require_inside(each)
            return
        for each in operands_of(expr):
            self._require_inside(each)

    def index(self, expr: Expr) -> Index:
        if loads(expr):
            raise OpaqueError
        return (
            Affine.of(expr, self.store.loops) if self._varies(expr) else Listed(self._array(expr))
        )

    def _varies(self, expr: Expr) -> bool:
        """Tell whether it follows the sizes, if only by the extent of a loop."""
        return bool(sizes_in(expr)) or not are_fixed(*map(self.store.loops.get, variables(expr)))

    def _array(self, expr: Expr) -> Array:
        if loads(expr) or (array := self.value(expr).array) is None:
            raise OpaqueError
        return array.reshape([1] * (len(self.extents) - array.ndim) + list(array.shape))

    def product_sum(self, a: Expr, b: Expr, kept: Sequence[int]) -> Labelled | None:
        """Sum `a * b` over the loops that are not `kept`, if that is a convolution or a matmul."""
        for image, weights in ((a, b), (b, a)):
            with suppress(OpaqueError):
                read = self._read(image) if self.is_no_larger(weights) else None
                if read and (result := self._convolved(read, weights, kept)):
                    return result
        if not (self.is_no_larger(a) and self.is_no_larger(b)):
            return None
        return contract(self._labelled(a, kept), self._labelled(b, kept), kept)

    def _labelled(self, expr: Expr, kept: Sequence[int]) -> Labelled:
        """Repeat the value along each summed loop, as that loop counts it each time."""
        value = self.value(expr)
        sizes = [1] * (len(self.extents) - value.rank) + list(value.shape)
        sizes = [sizes[loop] if loop in kept else n for loop, n in enumerate(self.extents)]
        labels = [loop for loop, size in enumerate(sizes) if size != 1]
        return value.broadcast(sizes).reshape([sizes[loop] for loop in labels]), labels

    def _spread(self, x: Labelled) -> Tensor:
        return arranged(x, *([loop] for loop in range(len(self.extents))))

    def _read(self, expr: Expr) -> _Read | None:
        """Recognise a load, also one that gives a constant just where it would leave its buffer."""
        condition, load, fill = branches_of(expr) or (None, expr, None)
        if not isinstance(load, tvm.ir.TensorLoad):
            return None
        if load.source not in self.buffers:
            raise OpaqueError
        exprs, shape = self.store.place(load.source, load.indices)
        tensor = self.buffers[load.source]
        indices = list(map(self.index, exprs))
        pairs = list(zip(indices, shape, strict=True))
        widths = [(maximum(-i.ends[0], 0), maximum(i.ends[1] + 1 - n, 0)) for i, n in pairs]
        inside: Array | None = np.array(True)
        for (index, size), width in zip(pairs, widths, strict=True):
            if any(width) and inside is not None and isinstance(index, Listed) and are_fixed(size):
                inside = inside & (index.places >= 0) & (index.places < size)
            elif any(width):
                inside = None
        if condition is None:
            if (self.active if inside is None else self.active & ~inside).any():
                raise ValueError(f"it reads outside the buffer {load.source.name!r}")
        elif (
            loads(condition)
            or self._varies(condition)
            or not isinstance(fill, tirx.FloatImm)
            or (self._array(condition) != inside).any()
        ):
            return None
        padded = pad(tensor, widths, value=0 if fill is None else fill.value)
        return _Read(
            padded, [i.shifted(before) for i, (before, _) in zip(indices, widths, strict=True)]
        )

    def _convolved(self, image: _Read, weights: Expr, kept: Sequence[int]) -> Labelled | None:
        windows, outputs, taps, tensor = [], {}, [], image.tensor
        for axis, index in enumerate(image.indices):
            loops = sorted(index.loops, key=lambda loop: loop not in kept)
            if [loop in kept for loop in loops] != [True, False]:
                continue
            stride, dilation = map(index.step, loops)
            if (
                not (isinstance(stride, int) and isinstance(dilation, int))
                or min(stride, dilation) < 1
            ):
                return None
            # What is too short for one more window need not be cut off.
            tensor = tensor.slice(
                axis, index.ends[0], minimum(index.ends[1] + stride, tensor.shape[axis])
            )
            windows.append(Window(tensor.shape[axis], self.extents[loops[1]], stride, dilation))
            outputs[axis] = loops[0]
            taps.append(loops[1])
        if not 1 <= len(windows) <= 3:
            return None
        x, w = _looked_up(replace(image, tensor=tensor), outputs), self._labelled(weights, kept)
        pixels = list(outputs.values())
        depth = [each for each in w[1] if each not in (*kept, *taps)]
        if len({*x[1], *taps}) < len(x[1]) + len(taps) or {*pixels} & {*w[1]} or {*depth} - {*x[1]}:
            return None
        groups = [each for each in kept if each in x[1] and each in w[1]]
        batch = [each for each in kept if each in x[1] and each not in (*groups, *pixels)]
        features = [each for each in kept if each in w[1] and each not in groups]
        result = convolve(
            arranged(x, batch, groups + depth, *([each] for each in pixels)),
            arranged(w, groups + features, depth, *([each] for each in taps)),
            None,
            windows,
            prod(self.extents[each] for each in groups),
        )
        labels = [*batch, *groups, *features, *pixels]
        return result.reshape([self.extents[each] for each in labels]), labels


def _looked_up(read: _Read, whole: Mapping[int, int]) -> Labelled:
    """The axes in `whole` are kept as they are, under those labels."""
    tensor, labels = read.tensor, list[int]()
    for axis, index in enumerate(read.indices):
        if axis in whole:
            labels.append(whole[axis])
        else:
            tensor = index.gather(tensor, len(labels))
            labels += index.loops
    if len(set(labels)) < len(labels):
        raise OpaqueError
    return tensor, labels
