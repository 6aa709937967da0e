"""A slice of torch's and of ONNX's own tests. `--seed` takes another."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"

pytestmark = pytest.mark.slow


def test_a_slice_of_opinfo_is_right(request):
    start = request.config.getoption("seed") % 40
    options = ["--every=40", f"--start={start}", "--samples=1", "--workers=1", "--json=all.json"]
    subprocess.run([sys.executable, SCRIPTS / "opinfo_sweep.py", *options], check=True)
    outcomes = [each["outcome"] for each in json.loads(Path("all.json").read_text())]
    assert outcomes.count("passed") >= 10 and "caught" not in outcomes


def test_a_slice_of_onnx_s_suite_is_right(request):
    start = request.config.getoption("seed") % 50
    command = [sys.executable, SCRIPTS / "onnx_conformance.py", "--every=50", f"--start={start}"]
    results = json.loads(subprocess.check_output([*command, "--json"]))
    outcomes = [each["outcome"] for each in results]
    assert outcomes.count("passed") >= 18 and "caught" not in outcomes
