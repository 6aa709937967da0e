import functools
import gc
import os

import pytest
import torch
import torch._export.utils

from fusetune.codegen.link import link
from fusetune.measure.fresh_process import run_here
from fusetune.system import driver

# TVM's idle threads would otherwise spin for 0.3 s after a call, on the other worker's core.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "3000")

BUILD_HUNDREDS = ("decoders", "frontends", "fusion", "integers", "loops", "programs", "ranges")
"""The folders whose tests take most of the time, by the number of modules that they build."""


def no_gpu(index=0):
    raise driver.NoGpuError("the tests hide it")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """No test reads the user's records, writes into the checkout, or uses a GPU unless marked."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if request.node.get_closest_marker("gpu"):
        try:
            driver.local_gpu()
        except driver.NoGpuError as error:
            pytest.skip(str(error))
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(driver, "local_gpu", no_gpu)


def link_unoptimised(module, linker, path, sources, flags, *rest):
    link(module, linker, path, sources, [*flags, "-O0"], *rest)


@pytest.fixture(autouse=True)
def built_quickly(request, monkeypatch):
    """Verifying in a new process, and optimising the launcher's C, are much of a small build."""
    if request.path.parent.name in BUILD_HUNDREDS and not request.config.getoption("fresh"):
        monkeypatch.setattr(
            "fusetune.pipeline.verifier.run_in_fresh_process",
            lambda path, options, calls, _: run_here(path, options, calls),
        )
        for backend in ("cpu", "cuda"):
            monkeypatch.setattr(f"fusetune.backends.{backend}.backend.link", link_unoptimised)


def pytest_collection_modifyitems(config, items):
    # By far the longest test goes first, so that the other workers do not end up waiting for it.
    items.sort(key=lambda item: not item.name.startswith("test_the_gpu_tests_pass_on_the_emulator"))
    if part := config.getoption("part"):
        on_gpu = [item for item in items if item.get_closest_marker("gpu")]
        sampled = [item for item in on_gpu if item.path.parent.name in BUILD_HUNDREDS]
        rest = set(sampled) - set(sampled[::5])
        rest |= {item for item in on_gpu if item.get_closest_marker("slow")}
        items[:] = [item for item in on_gpu if (item in rest) == (part == "rest")]


def pytest_collection_finish():
    """Imports leave millions of objects, and two workers already keep two cores busy."""
    gc.freeze()
    gc.set_threshold(20_000)
    torch.set_num_threads(1)
    # Each export would look up all of torch's built-in operators again, once for each namespace.
    utils = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)


def pytest_addoption(parser):
    add = parser.addoption
    add("--schedules", type=int, default=2, help="random schedules for each template and shape")
    add("--shapes", type=int, default=2, help="random workloads for each CUDA template")
    add("--graphs", type=int, default=16, help="random graphs to fuse; an eighth on a GPU")
    add(
        "--part",
        choices=["quick", "rest"],
        help="of GPU tests: `rest` is the slow ones, and four in five of those in BUILD_HUNDREDS",
    )
    add("--fresh", action="store_true", help="build and verify every module as for users")
    add("--seed", type=int, default=0, help="of those graphs")
