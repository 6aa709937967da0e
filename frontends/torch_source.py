"""Obtains a torch model from a factory or a .pt2 file."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fusetune.core.errors import FusetuneError, summarize
from fusetune.frontends.inputs import InputHint, collect_hints


def instantiate(
    found: Any, label: str, hints: Sequence[InputHint]
) -> tuple[Any, Sequence[InputHint]]:
    """Call `found` if it is a factory. The user's `hints` take the place of its own examples."""
    if callable(found) and not isinstance(found, torch.nn.Module | torch.export.ExportedProgram):
        try:
            found = found()
        except Exception as error:
            raise FusetuneError(f"calling {label} failed with {summarize(error)}") from error
    if isinstance(found, tuple) and len(found) == 2:
        return found[0], hints or collect_hints(found[1], ())
    return found, hints


def read_program(path: Path) -> torch.export.ExportedProgram:
    remedy = "write it with torch.export.save"
    if not zipfile.is_zipfile(path):
        raise FusetuneError(f"{path} is not a .pt2 archive, or is cut short; {remedy}")
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise FusetuneError(f"cannot read {path} ({summarize(error)}); {remedy}") from error
