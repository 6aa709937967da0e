"""Finds the system's compiler driver for a device. TVM generates the code, but cannot link it."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
from functools import cache

from fusetune.core.errors import FusetuneError

_NATIVE = ("g++", "gcc", "clang++", "clang", "c++", "cc")


@cache
def _architecture(program: str) -> str:
    answer = subprocess.run([program, "-dumpmachine"], capture_output=True, text=True)
    return answer.stdout.partition("-")[0]


def find_linker(triple: str) -> str:
    """Return CXX or CC, or else the first driver on PATH, that links for this processor."""
    architecture, chosen = triple.partition("-")[0], os.environ.get("CXX") or os.environ.get("CC")
    if chosen and shutil.which(chosen) is None:
        raise FusetuneError(
            f"a compiler is needed to link modules, and {chosen!r}, from CXX or CC, is not a "
            "program; point it to one, or unset it"
        )
    for name in (*filter(None, [chosen]), *_NATIVE, f"{triple}-g++", f"{triple}-gcc"):
        if (program := shutil.which(name)) and _architecture(program) == architecture:
            return program
    package = "g++" if architecture == platform.machine() else f"gcc-{triple.replace('_', '-')}"
    raise FusetuneError(
        f"a compiler for {architecture} is needed to link modules, and none is on PATH; install "
        f"one (on Debian or Ubuntu: apt install {package}), or point CXX to one"
    )
