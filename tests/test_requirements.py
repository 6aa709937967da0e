"""Installing fusetune leaves people's own packages alone. `.ci/floors` tests the oldest ones."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
REQUIRED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def test_the_floors_admit_what_works_and_nothing_older():
    assert "2.9.0" in REQUIRED["torch"]
    assert "1.18.0" not in REQUIRED["onnx"]
    assert "2.2.4" not in REQUIRED["numpy"]


def test_a_users_own_xgboost_is_not_overwritten():
    assert "xgboost" in REQUIRED and "xgboost-cpu" not in REQUIRED
