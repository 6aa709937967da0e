"""Where NVIDIA's libraries and headers are, for each CUDA that fusetune works with."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

_IN_SITE_PACKAGES = {13: ("cu13",), 12: ("cuda_nvrtc", "cuda_runtime", "nvfatbin")}
EXTRAS = {13: "cuda", 12: "cuda12"}
"""For each major release, newest first, the extra of fusetune that installs it."""
RUNTIMES = {13: "'nvidia-cuda-runtime==13.*'", 12: "nvidia-cuda-runtime-cu12"}


def needed_major(ptx_release: int) -> int:
    """Return the CUDA that built a module. One that does not say is for the newest."""
    return ptx_release // 1000 or max(EXTRAS)


def _roots(major: int) -> Iterator[Path]:
    """Give pip's packages, and then the toolkits."""
    for folder in sys.path:
        yield from (Path(folder, "nvidia", each).absolute() for each in _IN_SITE_PACKAGES[major])
    toolkits = [*map(os.environ.get, ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")), "/usr/local/cuda"]
    for toolkit in map(Path, filter(None, toolkits)):
        yield from (*toolkit.glob("targets/*"), toolkit)


def library(name: str, major: int) -> Path:
    """Return the file of such a library as `nvrtc`, or else its bare name for the loader."""
    file = f"lib{name}.so.{major}"
    paths = (root / folder / file for root in _roots(major) for folder in ("lib", "lib64"))
    return next((each for each in paths if each.exists()), Path(file))


def headers(major: int) -> Path | None:
    """Return the folder of those that come with that release's runtime."""
    folder = library("cudart", major).parent.parent / "include"
    return folder if folder.is_absolute() and (folder / "cuda_fp16.h").exists() else None
