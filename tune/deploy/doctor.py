"""Checks an installation, and says how to mend it."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from fusetune.core.device import INSTRUCTION_SETS
from fusetune.core.errors import FusetuneError, summarize
from fusetune.runtime.loaders import loader_for
from fusetune.system import driver, host
from fusetune.system.installation import pinned_tvm

_TUNING_PACKAGES = ("torch", "onnx", "onnxruntime", "xgboost", "lark", "orjson", "tqdm")
_KERNEL_SECONDS = 300


@dataclass(frozen=True)
class Finding:
    """`status` is `ok`, `failed`, or `absent` for what an installation may go without."""

    subject: str
    status: str
    detail: str


class _AbsentError(Exception):
    pass


def examine() -> list[Finding]:
    findings: list[Finding] = []

    def check(subject: str, probe: Callable[[], str], *needs: str) -> None:
        try:
            if unmet := [f.subject for f in findings if f.subject in needs and f.status != "ok"]:
                raise _AbsentError(f"not tried, for want of {' and '.join(unmet)}")
            findings.append(Finding(subject, "ok", probe()))
        except _AbsentError as absence:
            findings.append(Finding(subject, "absent", str(absence)))
        except Exception as error:
            text = str(error) if isinstance(error, FusetuneError) else summarize(error)
            findings.append(Finding(subject, "failed", text))

    for name, wanted in pinned_tvm().items():
        check(name, lambda: _version(name, wanted))  # noqa: B023 - it is called at once
    check("processor", _processor)
    check("tuning packages", _tuning_packages)
    check("compiler", _compiler, "processor", "tuning packages")
    check("GPU", _gpu)
    check("NVRTC", _nvrtc)
    check("CPU kernel", lambda: _kernel("cpu"), *pinned_tvm(), "compiler")
    check("GPU kernel", lambda: _kernel("cuda"), *pinned_tvm(), "compiler", "GPU", "NVRTC")
    return findings


def _version(name: str, wanted: str) -> str:
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        found = "nothing"
    if found != wanted:
        raise FusetuneError(f"{found} is installed; pip install {name}=={wanted}")
    return found


def _processor() -> str:
    if not (available := host.instruction_sets()):
        raise FusetuneError(f"it has none of {', '.join(INSTRUCTION_SETS)}")
    return str(host.host_device(available[0], host.physical_cores()))


def _tuning_packages() -> str:
    if missing := [name for name in _TUNING_PACKAGES if find_spec(name) is None]:
        raise _AbsentError(
            f"without {', '.join(missing)}, modules only run; to tune, install fusetune with its "
            "dependencies"
        )
    return ", ".join(_TUNING_PACKAGES)


def _compiler() -> str:
    from fusetune.codegen.linker import find_linker

    return find_linker(INSTRUCTION_SETS[host.instruction_sets()[-1]].triple)


def _gpu() -> str:
    try:
        return str(driver.local_gpu())
    except driver.NoGpuError as error:
        raise _AbsentError(str(error)) from error


def _nvrtc() -> str:
    from fusetune.backends.cuda.nvrtc import check_nvrtc
    from fusetune.backends.cuda.toolchain import toolchain

    gpu = driver.gpu_here()
    isa = gpu.isa if gpu else "sm_90"
    try:
        check_nvrtc(isa)
    except FusetuneError as error:
        raise _AbsentError(str(error)) from error
    release = toolchain().release
    if gpu and (reason := loader_for(gpu).obstacle(release)):
        raise FusetuneError(f"a module that it builds {reason}")
    return f"{driver.spelled(release)}, compiles for {isa}"


def _kernel(target: str) -> str:
    """In a process of its own, since a broken library can end one with a signal."""
    command = [sys.executable, "-P", "-m", "fusetune.deploy.trial_kernel", target]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_KERNEL_SECONDS
    )
    if result.returncode:
        last_words = result.stderr.strip().rpartition("\n")[2]
        raise FusetuneError(f"it ended with status {result.returncode}: {last_words}")
    return result.stdout.strip()
