"""Opens a module's file for a device, with the threads that it is to use."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from fusetune.core.errors import FusetuneError, UsageError
from fusetune.formats.manifest import Manifest, append_manifest, remove_manifest
from fusetune.runtime.loaders import LOADERS, loader_for, read_module
from fusetune.runtime.module import Module
from fusetune.system import driver, host


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: object = None,
    check_indices: str = "immediate",
) -> Module:
    """Load a module. It runs on the threads it was built for, up to the cores that are here.

    A GPU's module runs on `device`: "cuda:0" by default, or "cuda:1", or a `torch.device`. With
    `check_indices="deferred"` its calls never wait, and a later one reports a bad index.

    A module is native code: load only those that you would trust as a library.
    """
    if check_indices not in ("immediate", "deferred"):
        raise UsageError(f"check_indices is 'immediate' or 'deferred', not {check_indices!r}")
    return open_module(path, threads, device, must_run=True, defers=check_indices == "deferred")


def note_source_error(module: Module, error: float) -> None:
    """Write it into the file of a module that was just built, whose path may be gone."""
    path = Path(f"/proc/self/fd/{module._file.fileno()}")
    append_manifest(path, replace(remove_manifest(path), source_error=error))
    module._manifest = replace(module._manifest, source_error=error)


def open_module(
    path: str | os.PathLike[str],
    threads: int | None,
    device: object,
    *,
    must_run: bool,
    defers: bool = False,
) -> Module:
    file, manifest = read_module(Path(path).expanduser())
    try:
        loader = loader_for(manifest.device, _chosen_index(device, manifest, path))
        if (obstacle := loader.obstacle(manifest.ptx_release)) and must_run:
            raise FusetuneError(f"{path} {obstacle}")
        if threads is not None:
            host.check_threads(threads)
        used = loader.threads(threads)
        start = partial(loader.start, file, manifest, used, defers)
        return Module(file, manifest, used, obstacle or start)
    except BaseException:
        file.close()
        raise


def _chosen_index(device: object, manifest: Manifest, path: str | os.PathLike[str]) -> int:
    name, index = manifest.device.kind if device is None else str(device), driver.gpu_index(device)
    if index is None and name not in LOADERS:
        kinds = ", ".join(map(repr, LOADERS))
        raise UsageError(f"the device must be {kinds}, or one such as 'cuda:1', not {name!r}")
    if not name.startswith(manifest.device.kind):
        raise FusetuneError(
            f"{path} was built for {manifest.device}, and cannot run on {name}; build it again "
            f"with --target {name}"
        )
    return index or 0
