"""From `--target` and `--threads` to a device, and the check that code can be linked for it."""

from __future__ import annotations

import shutil

import tvm
from tvm.support import cc
from tvm.target import codegen

from fusetune.core import host
from fusetune.core.device import INSTRUCTION_SETS, Device
from fusetune.core.errors import FusetuneError, UsageError

_LLVM_FEATURES = {"avx512": "avx512vl", "avx2": "avx2", "sse4": "sse4.2", "neon": "neon"}


def resolve_device(target: str | None, threads: int | None) -> Device:
    available = host.instruction_sets()
    if not available:
        raise FusetuneError(f"this processor has none of {', '.join(INSTRUCTION_SETS)}")
    isa = available[0] if target in (None, "cpu", "llvm") else _instruction_set(str(target))
    if isa not in available:
        raise FusetuneError(
            f"this processor cannot run {isa} code, so it could not be verified; use --target "
            f"{' or '.join(f'cpu:{name}' for name in available)}, or build on that machine"
        )
    return host.host_device(isa, host.check_threads(threads))


def _instruction_set(target: str) -> str:
    kind, _, isa = target.partition(":")
    if kind == "cpu" and isa in INSTRUCTION_SETS:
        return isa
    unknown = UsageError(
        f"the target {target!r} is not supported; use cpu, cpu:ISA with one of "
        f"{', '.join(INSTRUCTION_SETS)}, or a TVM tag or target JSON of the kind llvm"
    )
    if kind in ("cpu", "cuda"):
        raise unknown
    try:
        parsed = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise unknown from error
    if parsed.kind.name == "llvm":
        for name, feature in _LLVM_FEATURES.items():
            if codegen.target_has_features(feature, parsed):
                return name
    raise unknown


def check_compiler() -> None:
    """TVM generates the code itself, but links it with the system's compiler."""
    compiler = cc.get_cc()
    if compiler is None or shutil.which(compiler) is None:
        reason = (
            f"{compiler!r}, from CXX or CC, is not a program" if compiler else "none is on PATH"
        )
        raise FusetuneError(
            f"a C++ compiler is needed to link modules, and {reason}; install g++ or clang++ "
            "(on Debian or Ubuntu: apt install g++), or point CXX to one"
        )
