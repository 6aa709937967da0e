"""Only templates and its own definition may ask which family, precision or back end one has."""

import ast
from pathlib import Path
from typing import get_args

import pytest

from fusetune.backends.registry import BACKENDS
from fusetune.core.device import Device
from fusetune.core.families import FAMILIES
from fusetune.core.precision import PRECISIONS

ROOT = Path(__file__).parents[1]
DEFINITIONS = (
    *("tune/core/families/", "tune/core/precision.py", "schedules/"),
    *("tune/backends/cpu/", "tune/backends/cuda/", "tune/runtime/loaders.py"),
)
NAMES = {*(each.name for each in FAMILIES), *PRECISIONS, *BACKENDS}
CLASSES = {each.__name__ for each in (*FAMILIES, *get_args(Device), *BACKENDS.values())}


def words(node):
    return {getattr(each, "attr", getattr(each, "id", None)) for each in ast.walk(node)}


def is_branch_on_a_name(node):
    """A name counts where it is compared with something of ours: `matmul` is an operator too."""
    if isinstance(node, ast.Compare):
        texts = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
        return texts & NAMES and words(node) & {"family", "precision", "kind", "backend"}
    is_type_test = isinstance(node, ast.Call) and words(node.func) & {"isinstance", "issubclass"}
    return is_type_test and any(words(kinds) & CLASSES for kinds in node.args[1:])


def branches_on_names(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_branch_on_a_name(node)]


@pytest.mark.parametrize(
    "source",
    [
        "call.workload.family.name in ('matmul', 'conv')",
        "options.precision.name == 'fp16'",
        "device.kind != 'cuda'",
        "isinstance(device, Gpu)",
        "isinstance(workload.family, families.Conv | families.Pool)",
    ],
)
def test_each_kind_of_branch_is_found(source):
    assert branches_on_names(source) == [1]


def test_nothing_else_branches_on_a_name():
    files = (
        path for each in ("tune", "frontends", "records") for path in (ROOT / each).rglob("*.py")
    )
    others = [path for path in files if not str(path.relative_to(ROOT)).startswith(DEFINITIONS)]
    found = [f"{path}:{line}" for path in others for line in branches_on_names(path.read_text())]
    assert others and not found
