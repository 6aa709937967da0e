"""A TVMScript module's inputs, outputs and reference."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import tvm
from tvm import relax, tirx

from fusetune.core.arrays import DTYPES
from fusetune.core.errors import FusetuneError
from fusetune.core.region import Region
from fusetune.core.signature import TensorSpec
from fusetune.frontends.algebra.graph import trace_graph
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import translating
from fusetune.frontends.inputs import Given
from fusetune.frontends.model import Model, numbered_outputs
from fusetune.frontends.regions import over_regions
from fusetune.frontends.sizes import Declared, Sizing, fix_sizes
from fusetune.frontends.tvmscript.graphs import translate
from fusetune.frontends.tvmscript.lift import specialized, written
from fusetune.frontends.tvmscript.statements import fixed
from fusetune.frontends.tvmscript.updates import is_read_first, old_values, with_copies
from fusetune.frontends.unscheduled import UnscheduledReference
from fusetune.tir.sizes import is_of_sizes, tensor_type


def import_tvmscript(source: Any, given: Given) -> list[Model]:
    entry = source if isinstance(source, tirx.PrimFunc) else _entry(source)
    outputs = written(entry) if isinstance(entry, tirx.PrimFunc) else set()
    named = list(zip(_distinct_names(entry.params), entry.params, strict=True))
    if olds := {each: old_values(each) for each in outputs if is_read_first(entry, each)}:
        pairs = ((name, own) for name, each in named for own in (olds.get(each), each))
        named = [(name, own) for name, own in pairs if own is not None]
        entry = with_copies(entry, [param for _, param in named], olds)
    declared = [_declared(name, param) for name, param in named if param not in outputs]
    names = tuple(name for name, param in named if param in outputs)

    def module(specs: Sequence[TensorSpec]) -> tvm.IRModule:
        if isinstance(entry, tirx.PrimFunc):
            return _calling(entry, specs)
        own = source.clone()
        own["main"] = entry.with_attr("global_symbol", "main")
        return own

    def model(sizing: Sizing) -> Model:
        specs = sizing.inputs_with(Region(sizing.box).sizes)
        traced = trace_graph(sizing, lambda inputs: _translate(module(specs), inputs))
        reference = UnscheduledReference(lambda at: module(sizing.at(at).inputs), sizing, traced)
        own = names or numbered_outputs(traced.outputs)
        return Model(traced, own, sizing, reference, exact=reference.exact)

    return over_regions(fix_sizes(declared, given), model)


def _translate(module: tvm.IRModule, inputs: list[Tensor]) -> list[Tensor]:
    with translating("the function"):
        return translate(module, inputs)


def _entry(module: tvm.IRModule) -> Any:
    functions = {str(var.name_hint): function for var, function in module.functions_items()}
    graphs = [each for each in functions.values() if isinstance(each, relax.Function)]
    candidates = [functions["main"]] if "main" in functions else graphs or list(functions.values())
    if len(candidates) != 1:
        raise FusetuneError(f"the IRModule has the functions {sorted(functions)}; name one `main`")
    return candidates[0]


def _distinct_names(params: Sequence[Any]) -> list[str]:
    """TE calls every input `placeholder` and every result `compute`, unless it is told not to."""
    given, names = [str(param.name) for param in params], list[str]()
    for name in given:
        numbered = (f"{name}_{number}" for number in count(1))
        unused = (each for each in numbered if each not in (*given, *names))
        names.append(next(unused) if name in names else name)
    return names


def _declared(name: str, param: Any) -> Declared:
    if not hasattr(param.ty, "shape") or str(param.ty.dtype) not in DTYPES:
        raise FusetuneError(f"the parameter {name!r} is not a tensor of {', '.join(DTYPES)}")
    if param.ty.shape is None:
        return Declared(name, None, str(param.ty.dtype))
    sizes = (
        int(n) if isinstance(n, tirx.IntImm) else getattr(n, "name", None) for n in param.ty.shape
    )
    return Declared(name, tuple(sizes), str(param.ty.dtype))


def _calling(function: tirx.PrimFunc, specs: Sequence[TensorSpec]) -> tvm.IRModule:
    """Return a module whose `main` calls `function`. What that stores to are its outputs."""
    stored = written(function)
    params = sorted(function.params, key=lambda param: param in stored)
    if not params or params[-1] not in stored:
        raise FusetuneError("the PrimFunc writes none of its parameters, so it has no output")
    ordered = tirx.PrimFunc(params, function.body, function.ret_type, function.attrs)
    function = specialized(ordered, {p: s.shape for p, s in zip(params, specs, strict=False)})
    if not all(is_of_sizes(n) for param in function.params for n in param.ty.shape):
        raise FusetuneError("the shapes of the PrimFunc's outputs do not follow from its inputs'")
    types = [tensor_type(list(map(fixed, p.ty.shape)), p.ty.dtype) for p in function.params]
    inputs = [relax.Var(spec.name, ty) for spec, ty in zip(specs, types, strict=False)]
    builder = relax.BlockBuilder()
    callee = builder.add_func(function.without_attr("global_symbol"), "function")
    call = builder.normalize(relax.call_tir(callee, inputs, types[len(inputs) :]))
    # Errors name this variable. The builder's own would share their names with its functions.
    result = relax.Var(function.attrs.get("global_symbol", "the PrimFunc"), call.ty)
    body = relax.SeqExpr([relax.BindingBlock([relax.VarBinding(result, call)])], result)
    main = builder.normalize(relax.Function(inputs, body, call.ty))
    builder.add_func(main.with_attr("global_symbol", "main"), "main")
    return builder.get()
