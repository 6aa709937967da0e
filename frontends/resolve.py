"""Tells which frontend a MODEL is for. Each framework is imported only when it is needed."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusetune.core.errors import FusetuneError, UsageError
from fusetune.frontends import builtin
from fusetune.frontends.inputs import InputHint
from fusetune.frontends.python_source import load_attribute

if TYPE_CHECKING:
    from fusetune.frontends.model import Model

_FORMS = "FILE.onnx, FILE.pt2, FILE.py:NAME or package.module:NAME"
_ATTRIBUTE = re.compile(r"(?P<source>.+\.py|[\w.]+):(?P<name>[\w.]+)")


def model_name(source: str) -> str:
    """Return a short name for a MODEL string, fit for a file."""
    attribute = _ATTRIBUTE.fullmatch(source)
    return attribute["name"] if attribute else Path(source).stem


def import_model(source: Any, hints: Sequence[InputHint] = ()) -> Model:
    if not isinstance(source, str | os.PathLike):
        return _import_object(source, hints)
    text = str(os.fspath(source))
    if text in builtin.NAMES:
        network, default_hints = builtin.create(text)
        model = _import_object(network, hints or default_hints)
        return replace(model, notes=(builtin.NOTE.format(name=text), *model.notes))
    if attribute := _ATTRIBUTE.fullmatch(text):
        from fusetune.frontends.torch_source import instantiate

        found = load_attribute(attribute["source"], attribute["name"])
        return _import_object(*instantiate(found, text, hints))
    return _import_file(Path(text).expanduser(), text, hints)


def _import_file(path: Path, text: str, hints: Sequence[InputHint]) -> Model:
    if not path.exists() and not path.suffix and os.sep not in text:
        close = difflib.get_close_matches(text.lower(), builtin.NAMES, n=1)
        raise FusetuneError(
            f"unknown model {text!r}{f' (did you mean {close[0]}?)' if close else ''}; the "
            f"built-in models are {', '.join(builtin.NAMES)}, and others are given as {_FORMS}"
        )
    if not path.is_file():
        raise FusetuneError(
            f"{text} is a folder, not a model file" if path.is_dir() else f"no such file: {text}"
        )
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from fusetune.frontends.onnx_model import import_onnx, read_onnx

        return import_onnx(read_onnx(path), hints)
    if suffix == ".pt2":
        from fusetune.frontends.torch_source import read_program

        return _import_object(read_program(path), hints)
    if suffix == ".py":
        raise UsageError(f"name the model inside {text}, as in {text}:NAME")
    raise FusetuneError(f"cannot tell what kind of model {text} is; give {_FORMS}")


def _import_object(source: Any, hints: Sequence[InputHint]) -> Model:
    packages = {cls.__module__.partition(".")[0] for cls in type(source).__mro__}
    if "onnx" in packages and type(source).__name__ == "ModelProto":
        from fusetune.frontends.onnx_model import import_onnx

        return import_onnx(source, hints)
    if "torch" in packages:
        import torch

        from fusetune.frontends.torch_model import import_module, import_program

        if isinstance(source, torch.nn.Module):
            return import_module(source, hints)
        if isinstance(source, torch.export.ExportedProgram):
            return import_program(source, hints)
    raise FusetuneError(
        f"cannot import a {type(source).__name__}; give a torch.nn.Module, an ExportedProgram, an "
        f"onnx.ModelProto, a built-in name, {_FORMS}"
    )
