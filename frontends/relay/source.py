"""A Relay file's inputs, weights, outputs and reference."""

from __future__ import annotations

import codecs
from collections.abc import Collection, Mapping
from pathlib import Path

import tvm

from fusetune.core.arrays import DTYPES, Array
from fusetune.core.errors import FusetuneError
from fusetune.frontends.algebra.graph import trace_graph
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.frontends.file_kinds import misread
from fusetune.frontends.inputs import Given
from fusetune.frontends.model import Model, numbered_outputs
from fusetune.frontends.regions import over_regions
from fusetune.frontends.relay import syntax, weights
from fusetune.frontends.relay.parser import METADATA, MOST_CHARACTERS, parse
from fusetune.frontends.relay.tensor_files import read_metadata, read_weights
from fusetune.frontends.relay.translate import check_operators, translate
from fusetune.frontends.sizes import Declared, Sizing, fix_sizes
from fusetune.frontends.unscheduled import UnscheduledReference


def import_relay(path: Path, given: Given) -> list[Model]:
    program = parse(_read(path), str(path))
    if "main" not in program.functions:
        raise FusetuneError(f"{path} defines no function @main")
    check_operators(program)
    params = _parameters(program.functions["main"], path)
    found = read_metadata(program.metadata, str(path)) if program.metadata else {}
    found |= read_weights(given.weights) if given.weights else {}
    inputs = _inputs(program, params, found, given)
    wanted = {name: kind for name, kind in params.items() if name not in inputs}
    values, notes = weights.complete(path, wanted | weights.constant_types(program), found, given)
    if given.weights and not found.keys() & values.keys():
        raise FusetuneError(f"{given.weights} holds no weight by a name that {path} reads")

    declared = [
        Declared(name, kind.shape, kind.dtype) if (kind := params[name]) else Declared(name)
        for name in inputs
    ]

    def models(changed: Mapping[str, Array]) -> list[Model]:
        def translation(tensors: list[Tensor]) -> list[Tensor]:
            CURRENT.get().weights = values | dict(changed)
            named = {name: Tensor(each).named(name) for name, each in CURRENT.get().weights.items()}
            named |= dict(zip(inputs, tensors, strict=True))
            return translate(program, [named[name] for name in params], named)

        def model(sizing: Sizing) -> Model:
            def fixed(sizes: Mapping[str, int]) -> tvm.IRModule:
                is_own = not sizing.ranges and sizes.items() <= sizing.sizes.items()
                return (
                    traced if is_own else trace_graph(sizing.fixed_at(sizes), translation)
                ).module

            traced = trace_graph(sizing, translation)
            reference = UnscheduledReference(fixed, sizing, traced)
            names = numbered_outputs(traced.outputs)
            return Model(traced, names, sizing, reference, notes, models, exact=reference.exact)

        return over_regions(fix_sizes(declared, given), model)

    return models({})


def _read(path: Path) -> str:
    """A file that is far too large is refused from its start alone."""
    with path.open("rb") as file:
        start = file.read(4 * (MOST_CHARACTERS + 64))
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")()
        try:
            text = decoder.decode(start)
            text += decoder.decode(file.read(), True) if METADATA in text else ""
        except UnicodeError as error:
            raise misread(path, "Relay text in UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parameters(main: syntax.Function, path: Path) -> dict[str, syntax.TensorType | None]:
    params = dict(main.params)
    if len(params) < len(main.params):
        raise FusetuneError(f"{path}, {main.place}: two parameters of @main have the same name")
    for name, kind in params.items():
        if kind is not None and getattr(kind, "dtype", None) not in DTYPES:
            raise FusetuneError(f"%{name} of {path} is not a tensor of {', '.join(DTYPES)}")
    return params


def _inputs(
    program: syntax.Program, params: Mapping[str, object], found: Collection[str], given: Given
) -> list[str]:
    """A parameter is an input if the user describes it, or else nothing shows it to be a weight."""
    open_params = [name for name in params if name not in found]
    positional = sum(hint.name is None for hint in given.hints)
    likely = weights.used_as_weights(program)
    if len(open_params) - len(likely.intersection(open_params)) < positional:
        likely -= set(open_params[:positional])
    named = {hint.name for hint in given.hints}
    return [name for name in params if name in named or not (name in found or name in likely)]
