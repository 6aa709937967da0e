"""The torch frontend: a module's inputs, outputs and reference, around `torch.export`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fusetune.core.arrays import Array, random_array
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.manifest import TensorSpec
from fusetune.frontends.indices import with_index_ranges
from fusetune.frontends.inputs import InputHint, check_hint, examples_of, match_hints
from fusetune.frontends.model import Model
from fusetune.frontends.torch_convert import convert_program


def import_module(module: torch.nn.Module, hints: Sequence[InputHint]) -> Model:
    parameters = inspect.signature(module.forward).parameters.values()
    matched = match_hints(hints, _input_names(module, hints))
    required = [p.name for p in parameters if p.default is p.empty and not _is_variadic(p)]
    if missing := [name for name in required if name not in matched] or (not matched and ["NAME"]):
        flags = " ".join(f"--input {name}=SHAPE" for name in missing)
        raise FusetuneError(f"a torch module needs its inputs' shapes: give {flags}, or examples")
    if any(each.training for each in module.modules()):
        warnings.warn(
            "the module is in training mode; it is compiled as in eval mode", stacklevel=2
        )

    rng, tensors = np.random.default_rng(0), {}
    for name, hint in matched.items():
        stand_in = random_array(TensorSpec(name, hint.shape, hint.dtype or "float32"), rng)
        tensors[name] = torch.tensor(stand_in if hint.example is None else hint.example)
    positional = sum(hint.name is None for hint in hints)
    args, kwargs = tuple(tensors.values())[:positional], dict(list(tensors.items())[positional:])
    try:
        with _evaluating(module):
            program = torch.export.export(module, args, kwargs)
    except Exception as error:
        raise FusetuneError(f"torch.export failed on the module: {summarize(error)}") from error

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _evaluating(module):
            return module(*args, **kwargs)

    return _import(program, list(matched), matched, forward)


def import_program(program: ExportedProgram, hints: Sequence[InputHint]) -> Model:
    names = [str(name) for name in program.graph_signature.user_inputs]
    return _import(program, names, match_hints(hints, names), program.module())


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _input_names(module: torch.nn.Module, hints: Sequence[InputHint]) -> list[str]:
    names: list[str] = []
    for parameter in inspect.signature(module.forward).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            rest = sum(hint.name is None for hint in hints) - len(names)
            names += [f"{parameter.name}_{i}" for i in range(rest)]
        elif parameter.kind is parameter.VAR_KEYWORD:
            names += [hint.name for hint in hints if hint.name and hint.name not in names]
        else:
            names.append(parameter.name)
    return names


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, training in modes.items():
            each.training = training


def _import(
    program: ExportedProgram,
    names: Sequence[str],
    hints: Mapping[str, InputHint],
    forward: Callable[..., Any],
) -> Model:
    placeholders = {node.name: node.meta.get("val") for node in program.graph.nodes}
    specs = []
    for name, placeholder in zip(names, program.graph_signature.user_inputs, strict=True):
        value = placeholders.get(placeholder)
        if not isinstance(value, torch.Tensor) or not all(type(n) is int for n in value.shape):
            raise FusetuneError(
                f"input {name!r} is not a tensor of fixed shape; export the model with tensors as "
                "its only inputs, and without dynamic_shapes"
            )
        specs.append(TensorSpec(name, tuple(value.shape), str(value.dtype).removeprefix("torch.")))
        if name in hints:
            check_hint(name, hints[name], specs[-1].shape, specs[-1].dtype)

    # The closure must not hold the program, and with it the traced graphs.
    structure = program.call_spec.in_spec

    def reference(inputs: Mapping[str, Array]) -> list[Array]:
        args, kwargs = pytree.tree_unflatten([torch.tensor(inputs[n]) for n in names], structure)
        with torch.no_grad():
            leaves = pytree.tree_leaves(forward(*args, **kwargs))
        return [leaf.detach().numpy() for leaf in leaves if leaf is not None]

    output_names = _output_names(program)
    module = convert_program(program)
    inputs = with_index_ranges(module, specs)
    return Model(module, inputs, output_names, examples_of(hints), reference, "torch")


def _output_names(program: ExportedProgram) -> tuple[str, ...]:
    """Name outputs by their keys or fields, and otherwise `output`, or `output_0` and so on."""
    values = list(program.graph_signature.user_outputs)
    if not any(values) or not all(isinstance(value, str | None) for value in values):
        raise FusetuneError("the module must return tensors, alone or in tuples and dicts")
    structure = pytree.tree_unflatten(range(len(values)), program.call_spec.out_spec)
    names = []
    for path, position in pytree.tree_flatten_with_path(structure)[0]:
        parts = [_key_value(key) for key in path]
        if not parts or isinstance(parts[0], int):
            parts.insert(0, "output")
        if values[position] is not None:
            names.append("_".join(map(str, parts)))
    return tuple(names)


def _key_value(key: Any) -> Any:
    if isinstance(key, pytree.SequenceKey):
        return key.idx
    return key.key if isinstance(key, pytree.MappingKey) else key.name
