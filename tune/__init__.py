"""fusetune: a tensor-program autotuner on Apache TVM. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from fusetune.core.errors import FusetuneError
from fusetune.fusion.ir.pattern import Pattern

if TYPE_CHECKING:
    from fusetune.api import build, tune
    from fusetune.runtime.module import Module
    from fusetune.runtime.module_file import load

__all__ = ["FusetuneError", "Module", "Pattern", "build", "load", "tune"]

# Importing on first use keeps `load` free of the compiler's dependencies, and `--help` quick.
_HOMES = {"build": "api", "tune": "api", "Module": "runtime.module", "load": "runtime.module_file"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusetune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fusetune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
