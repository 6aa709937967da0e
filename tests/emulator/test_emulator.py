"""The emulator notices what a GPU would get wrong, and the GPU's tests pass on it."""

import sys

import pytest
from emulator.emulated import HERE, emulate

MAY_BE_SKIPPED = {"torch cannot use this GPU", "the driver is older than NVRTC"}


@pytest.mark.parametrize(
    ("fault", "options", "complaints"),
    [
        ("none", ["--sanitize"], []),
        ("barrier", [], ["the result is wrong"]),
        ("wait", [], ["the result is wrong"]),
        ("read", ["--sanitize"], ["AddressSanitizer: heap-buffer-overflow", "READ of size"]),
        ("alignment", [], ["misaligned"]),
    ],
)
def test_a_fault_in_a_template_is_caught(fault, options, complaints):
    finished = emulate(*options, sys.executable, HERE / "faults.py", fault)
    assert bool(finished.returncode) == bool(complaints), finished.stderr
    assert all(each in finished.stderr for each in complaints), finished.stderr


@pytest.mark.parametrize("part", ["quick", pytest.param("rest", marks=pytest.mark.slow)])
def test_the_gpu_tests_pass_on_the_emulator(tmp_path, part):
    tests = [sys.executable, "-m", "pytest", HERE.parent, "-m", "gpu", "--part", part]
    options = [
        "-q",
        "-rfEs",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'runs'}",
    ]
    finished = emulate("--arch", "sm_90", *tests, *options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    *lines, totals = finished.stdout.splitlines()
    skipped = {line.partition(": ")[2] for line in lines if line.startswith("SKIPPED")}
    assert " passed" in totals and skipped <= MAY_BE_SKIPPED
