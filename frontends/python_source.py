"""Fetches NAME from `FILE.py:NAME` or `package.module:NAME`. This runs the user's code."""

import importlib
import importlib.util
import operator
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from fusetune.core.errors import FusetuneError, summarize

_OLDER_SPELLING = (
    r"'tir' from 'tvm|'tvm(\.script)?' has no attribute 'tir'|named 'tvm(\.script)?\.tir\b"
    r"|script' has no attribute 'block|does not support statement s_tir\.SBlock"
)
_TODAYS_SPELLING = (
    ". It seems written for an older TVM: write `from tvm.script import tirx as T`, `tvm.tirx` for "
    "`tvm.tir`, `@T.prim_func(s_tir=True)`, `T.sblock` for `T.block`, and `T.sblock_alloc_buffer` "
    "for a function's `T.alloc_buffer`"
)
_ADVICE = {
    _OLDER_SPELLING: _TODAYS_SPELLING,
    r"or pow\(\): '(Add|Sub|Mul|Div|Var|Call|Cast|TensorLoad)'": ". Write `T.pow(x, 2.0)`",
    r"(?s)buffer \w+ is used at .*block\.(reads|writes)": (
        " Inside a block, name a value as in `step: T.let = x[i] - y[i]`"
    ),
}


def load_attribute(source: str, name: str) -> Any:
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise FusetuneError(f"no such file: {source}")
    try:
        with _searching(path.absolute().parent if is_file else Path.cwd()):
            module = _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        advice = next((text for sign, text in _ADVICE.items() if re.search(sign, str(error))), "")
        raise FusetuneError(f"importing {source} failed with {summarize(error)}{advice}") from error
    try:
        return operator.attrgetter(name)(module)
    except AttributeError as error:
        raise FusetuneError(f"{source} defines no {name!r}") from error


@contextmanager
def _searching(folder: Path) -> Iterator[None]:
    """Let the code import its neighbours, as it could when run as a script."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"model_{uuid.uuid4().hex}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
