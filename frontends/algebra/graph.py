"""Runs a frontend's translation, and collects what it wrote as a Relax module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from fusetune.core.arrays import CODES, Array, stored_dtype
from fusetune.core.precision import Precision
from fusetune.core.provenance import Provenance
from fusetune.core.region import Region, are_fixed, current
from fusetune.core.signature import Check, TensorSpec
from fusetune.core.state import State
from fusetune.frontends.algebra.control.spans import nest
from fusetune.frontends.algebra.halves import round_before_jumps
from fusetune.frontends.algebra.index_ranges import example_ranges, settle_inputs
from fusetune.frontends.algebra.lengths import filled, packed
from fusetune.frontends.algebra.listed import list_sizes
from fusetune.frontends.algebra.shapes import concat
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.frontends.algebra.trace import CURRENT, Branch, Layer, Trace, translating
from fusetune.frontends.sizes import Sizing
from fusetune.operators.calls import function_of
from fusetune.tir.sizes import deciding, tensor_type


@dataclass(frozen=True)
class OutputForm:
    """What Relax's type does not tell of an output. The fields are as in a TensorSpec."""

    dtype: str
    length_axis: int | None
    replaces: int | None = None


@dataclass(frozen=True)
class Traced:
    """`main` returns the outputs, then their lengths and their `checks`, as a Variant has them.

    `widened`, `weights`, `layers` and `taps` are as in `Trace`.
    """

    module: tvm.IRModule
    inputs: tuple[TensorSpec, ...]
    forms: tuple[OutputForm, ...]
    checks: tuple[Check, ...]
    widened: frozenset[str]
    weights: Mapping[str, Array]
    layers: Sequence[Layer]
    provenance: Mapping[Any, Provenance]
    """By the constants of `module`."""
    taps: Mapping[str, Any]
    state: tuple[State, ...] = ()
    """`main` takes these after the inputs, and returns their new values last."""
    layer_names: Mapping[Any, str] = field(default_factory=dict)
    """By the variables of `module`."""
    branches: tuple[Branch, ...] = ()
    region: Region = field(default_factory=current)
    """That in which all this holds. Its formulas are in the shapes, the inputs and the checks."""
    weightless: Precision | None = None
    """That of its products of two computed tensors, if its layers have different ones."""

    @property
    def outputs(self) -> int:
        return len(self.forms)


def trace_graph(sizing: Sizing, translate: Callable[[list[Tensor]], Sequence[Tensor]]) -> Traced:
    """Over ranges, it raises `Split` where the model is not one computation in all of them."""
    with deciding(Region(sizing.box)):
        return _traced(sizing.inputs_with(current().sizes), translate, Trace(sizing.most_trips))


def _traced(
    inputs: Sequence[TensorSpec],
    translate: Callable[[list[Tensor]], Sequence[Tensor]],
    trace: Trace,
) -> Traced:
    token = CURRENT.set(trace)
    try:
        params, tensors = [], []
        for number, spec in enumerate(inputs):
            with translating(f"the input {spec.name!r}"):
                ty = tensor_type(spec.shape, stored_dtype(spec.dtype))
                params.append(relax.Var(f"input{number}", ty))
                tensors.append(_input(params[-1], number, spec.dtype))
        given = translate(tensors)
        with translating("the outputs"):
            outputs = [packed(each) if each.live else each for each in given]
            forms = tuple(
                OutputForm(x.dtype, x.live.axis if x.live else None, trace.replaced.get(n))
                for n, x in enumerate(given)
            )
            if counts := [each.live.count.reshape([1]) for each in given if each.live]:
                outputs.append(concat(counts, 0))
        specs, left = settle_inputs(inputs, trace.requirements)
        ranges = example_ranges(trace.bindings, [*trace.requirements, *trace.wishes])
        if left:
            checked = (filled(each.values, each.low) for each in left)
            outputs.append(concat([emit_kernel("extremes", _extremes, x) for x in checked], 0))
        outputs += [trace.updates[param] for param in trace.state if param in trace.updates]
        round_before_jumps()
        with translating("the outputs"):
            list_sizes(exprs := [each.expr for each in outputs])
            conditions = (x for each in trace.branches for x in each.conditions)
            bodies = nest([*exprs, *conditions, *trace.taps.values()])
    finally:
        CURRENT.reset(token)
    module = trace.builder.get()
    module["main"] = function_of("main", [*params, *trace.state], trace.bindings, exprs)
    for name, body in bodies.items():
        module[name] = body
    return Traced(
        module,
        tuple(replace(s, example_range=ranges.get(p)) for s, p in zip(specs, params, strict=True)),
        forms,
        tuple(Check(each.subject, each.low, each.high) for each in left),
        frozenset(trace.widened),
        trace.weights,
        trace.layers,
        trace.provenance,
        trace.taps,
        tuple(replace(each, is_updated=p in trace.updates) for p, each in trace.state.items()),
        trace.layer_names,
        tuple(trace.branches),
        current(),
    )


def new_state(state: State) -> Tensor:
    """Declare it, and return its values at the start of a call."""
    spec, known = state.spec, CURRENT.get().state
    param = relax.Var(
        f"state{len(known)}", relax.TensorType(list(spec.shape), stored_dtype(spec.dtype))
    )
    known[param], tensor = state, Tensor(param)
    tensor.dtype = spec.dtype
    CURRENT.get().lasting.add(param)
    return tensor


def set_state(old: Tensor, new: Tensor) -> None:
    """`old` is what `new_state` gave."""
    CURRENT.get().updates[old.expr] = new.astype(old.dtype).broadcast(old.shape)


def set_start(cache: Tensor, new: Tensor) -> None:
    """Like `set_state`, for as many of its first elements as `new` has."""
    CURRENT.get().updates[cache.expr] = new


def _input(param: Any, number: int, dtype: str) -> Tensor:
    tensor = Tensor(param)
    tensor.dtype = dtype
    if "int" in dtype and dtype not in CODES:
        is_fixed = are_fixed(*tensor.shape)
        tensor.origin = number, np.arange(tensor.size).reshape(tensor.shape) if is_fixed else None
    return tensor


def _extremes(values: Any) -> Any:
    """Give the least value, and the greatest. Complementing an integer reverses their order."""
    axes = [te.reduce_axis((0, size)) for size in values.shape]
    value = values(*axes).astype("int64")

    def complemented(side: Any, x: Any) -> Any:
        return tirx.Select(tirx.EQ(side, tirx.const(0, side.ty.dtype)), tirx.bitwise_not(x), x)

    if not axes:
        return te.compute([2], lambda _: value)
    peaks = te.compute([2], lambda side: te.max(complemented(side, value), axis=axes))
    return te.compute([2], lambda side: complemented(side, peaks[side]))
