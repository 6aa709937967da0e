"""CUDA 12's compiler and drivers serve as 13's do, and a mixture says what to install."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from emulator.emulated import emulate

import fusetune
from fusetune.backends.cuda.nvrtc import compile_cuda
from fusetune.backends.cuda.toolchain import toolchain
from fusetune.backends.targets import resolve_device
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.runtime.cuda_libraries import TVM_LIBRARY, cuda_runtime, relinked
from fusetune.runtime.loaders import loader_for
from fusetune.system import cuda_packages, driver
from fusetune.system.installation import package_folder

TESTS = Path(__file__).parents[1]
KERNEL = 'extern "C" __global__ void twice(float* x) { *x *= 2; }'
# It calls itself 12.8, lacks what that lacks, and leaves all else to the installed one.
STAND_IN = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 8, 0; }
int nvrtcCompileProgram(void* program, int count, const char** options) {
  for (int i = 0; i < count; i++)
    if (!strcmp(options[i], "--no-cache")) return 5;
  int (*real)(void*, int, const char**) = dlsym(RTLD_NEXT, "nvrtcCompileProgram");
  return real(program, count, options);
}
"""


@pytest.fixture
def stand_in(tmp_path):
    """A folder like that of pip's packages for CUDA 12."""
    installed, packages = cuda_packages.library("nvrtc", 13).parent, tmp_path / "site/nvidia"
    for package, name in (("cuda_runtime", "cudart"), ("nvfatbin", "nvfatbin")):
        (folder := packages / package / "lib").mkdir(parents=True)
        (folder / f"lib{name}.so.12").symlink_to(installed / f"lib{name}.so.13")
    (packages / "cuda_runtime/include").symlink_to(installed.parent / "include")
    (folder := packages / "cuda_nvrtc/lib").mkdir(parents=True)
    command = ["g++", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnvrtc.so.12"]
    command += ["-Wl,-soname,libnvrtc.so.12,--no-as-needed", f"-Wl,-rpath,{installed}"]
    subprocess.run(
        [*command, f"-L{installed}", "-l:libnvrtc.so.13"], input=STAND_IN, text=True, check=True
    )
    return packages.parent


@pytest.fixture
def driver_for_12(monkeypatch):
    monkeypatch.setattr(driver, "release", lambda: 12080)
    monkeypatch.setattr(driver, "local_gpu", lambda index=0: GPU_ARCHITECTURES["sm_90"])
    toolchain.cache_clear()
    yield
    toolchain.cache_clear()
    compile_cuda.cache_clear()


def test_an_nvrtc_that_torch_has_loaded_does_no_harm(stand_in):
    program = (
        "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)\n"
        "from fusetune.backends.cuda.nvrtc import compile_cuda\n"
        f"print(compile_cuda({KERNEL!r}, 'sm_80').ptx)"
    )
    command = [sys.executable, "-c", program, stand_in / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"]
    assert ".entry twice" in subprocess.check_output(command, text=True)


@pytest.mark.usefixtures("driver_for_12")
def test_a_driver_for_cuda_12_gets_that_nvrtc(stand_in, monkeypatch):
    monkeypatch.syspath_prepend(stand_in)
    assert toolchain().release == 12080
    assert ".entry twice" in compile_cuda(KERNEL, "sm_80").ptx
    assert loader_for(driver.local_gpu()).obstacle(12090) is None


@pytest.mark.usefixtures("driver_for_12")
def test_with_only_cuda_13_such_a_driver_is_told_what_to_install(monkeypatch):
    roots = cuda_packages._roots
    monkeypatch.setattr(cuda_packages, "_roots", lambda major: roots(major) if major > 12 else [])
    remedy = r"driver 580 or later, or run pip install '\.\[cuda12\]'"
    with pytest.warns(UserWarning, match=f"using the CPU and not the GPU: .* {remedy}"):
        assert resolve_device(None, None).kind == "cpu"
    with pytest.raises(fusetune.FusetuneError, match=remedy):
        fusetune.load(TESTS / "released/module-2-cuda.bin")


def test_the_relinked_library_asks_for_the_runtime_of_cuda_12():
    library = (package_folder("tvm") / "lib" / TVM_LIBRARY).read_bytes()
    Path("copy.so").write_bytes(relinked(library, 12))
    needs = subprocess.check_output(["objdump", "-p", "copy.so"], text=True)
    (hashed,) = (line.split()[0] for line in needs.splitlines() if "0x0" in line and "cuda" in line)
    # The hash of CUDA 12's own library, as objdump shows it among that one's versions.
    assert hashed == "0x0ff3db22" and "libcudart.so.13" not in needs


@pytest.mark.gpu
def test_a_tvm_that_has_started_on_too_new_a_runtime_is_told_what_to_install(monkeypatch):
    if driver.release() < 13000:
        pytest.skip("it needs a driver for CUDA 13")
    cuda_runtime()
    monkeypatch.setattr(driver, "release", lambda: 12080)
    with pytest.raises(fusetune.FusetuneError, match=r"driver 580 .* torch for CUDA 12"):
        cuda_runtime.__wrapped__()


@pytest.mark.download
@pytest.mark.parametrize(("release", "driver_release"), [("12.6", 12020), ("12.8", 12080)])
def test_the_real_cuda_12_builds_modules_that_run(release, driver_release, tmp_path, monkeypatch):
    names = ("cuda-nvrtc", "cuda-runtime", "nvfatbin")
    packages = [f"nvidia-{name}-cu12=={release}.*" for name in names]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site"]
    subprocess.run([*install, *packages], check=True)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(TESTS)]))
    # The loader stops at this file, and so misses any runtime of CUDA 13 that the machine has.
    Path("libcudart.so.13").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    older = ["--arch", "sm_90", "--driver", str(driver_release), sys.executable, "-m"]

    def succeeds(*command):
        finished = emulate(*older, *command)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    findings = succeeds("fusetune", "doctor")
    assert f"{release}, compiles for sm_90" in findings
    for model, precision in (("transformer", "bf16"), ("convolutional", "fp16")):
        options = ["--precision", precision, "--trials", "4", "--log", "a.jsonl", "--json"]
        summary = json.loads(succeeds("fusetune", "tune", f"gpu_models:{model}", *options))
        assert summary["verified"] and summary["device"]["isa"] == "sm_90"
    calls = TESTS / "runtime/test_cuda_calls.py"
    # The oldest drivers have to wait now and then, so the counts of waits differ.
    chosen = "not (format_1 or a_warm_call or one_wait)"
    succeeds("pytest", "-q", "-p", "no:cacheprovider", calls, "-k", chosen)
