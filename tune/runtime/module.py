"""A built model, loaded and ready to call."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from fusetune.core import host
from fusetune.core.arrays import Array, aligned
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.files import replacing
from fusetune.core.manifest import Kernel, Manifest, TensorSpec, read_manifest
from fusetune.runtime.threads import use_threads


class Module:
    """A model compiled for fixed input shapes. `tune`, `build` and `load` return one.

    Calls from several threads take turns.
    """

    def __init__(self, file: BinaryIO, manifest: Manifest, threads: int) -> None:
        # Holding the file open lets `save` work after its path is replaced or deleted.
        self._file = file
        weakref.finalize(self, file.close)
        self._manifest = manifest
        self._threads = threads
        self._lock = threading.Lock()
        self._machine = VirtualMachine(_open_library(file), tvm.cpu())
        self._main = self._machine["main"]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels, in the order in which they run."""
        return self._manifest.kernels

    @property
    def threads(self) -> int:
        return self._threads

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on inputs given by position or name. Return one output, or a tuple of several."""
        names = [spec.name for spec in self.inputs]
        if len(args) > len(names):
            raise FusetuneError(f"got {len(args)} inputs, but this module takes {names}")
        given = dict(zip(names, args, strict=False))
        if twice := sorted(given.keys() & kwargs.keys()):
            raise FusetuneError(f"input {twice[0]!r} was given both by position and by name")
        outputs = tuple(self.run(given | kwargs).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on inputs by name. The outputs are torch tensors if any input is, else NumPy's."""
        names = [spec.name for spec in self.inputs]
        if inputs.keys() != set(names):
            raise FusetuneError(f"got the inputs {list(inputs)}, but this module takes {names}")
        tensors = [tvm_ffi.from_dlpack(_checked(spec, inputs[spec.name])) for spec in self.inputs]
        with self._lock:
            use_threads(self._threads)
            results = self._main(*tensors)
        arrays = [np.from_dlpack(result) for result in results]
        if any(map(_is_torch, inputs.values())):
            arrays = [sys.modules["torch"].from_dlpack(result) for result in results]
        return {spec.name: array for spec, array in zip(self.outputs, arrays, strict=True)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module to one self-contained file."""
        with replacing(Path(path)) as target:
            while block := os.pread(self._file.fileno(), 1 << 22, target.tell()):
                target.write(block)

    def __repr__(self) -> str:
        def listed(specs: tuple[TensorSpec, ...]) -> str:
            return ", ".join(f"{s.name}: {s.dtype}{list(s.shape)}" for s in specs)

        return f"<fusetune.Module ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Module:
    """Load a module. It runs on the threads it was built for, up to the cores that are here.

    A module is native code: load only those that you would trust as a library.
    """
    try:
        file = Path(path).open("rb")  # noqa: SIM115 - the module keeps it open
    except OSError as error:
        raise FusetuneError(f"cannot read the module {path}: {error.strerror}") from error
    try:
        manifest = read_manifest(file, str(path))
        isa, available = manifest.device.isa, host.instruction_sets()
        if isa not in available:
            raise FusetuneError(
                f"{path} needs the {isa} instruction set, and this processor has "
                f"{', '.join(available)}; build it again on this machine"
            )
        if threads is None:
            threads = min(manifest.device.threads, host.physical_cores())
        return Module(file, manifest, host.check_threads(threads))
    except BaseException:
        file.close()
        raise


def _open_library(file: BinaryIO) -> tvm.runtime.Module:
    # The loader would answer a path that it has seen with the library it loaded then. A link with
    # a new name to the open file gives it the very bytes that were checked, whatever their suffix.
    with tempfile.TemporaryDirectory(prefix="fusetune-") as folder:
        link = Path(folder, f"{uuid.uuid4().hex}.so")
        link.symlink_to(f"/proc/self/fd/{file.fileno()}")
        try:
            return tvm_ffi.load_module(link, keep_module_alive=False)
        except RuntimeError as error:
            raise FusetuneError(f"cannot load {file.name}: {summarize(error)}") from error


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _checked(spec: TensorSpec, value: Any) -> Array:
    try:
        array = np.asarray(value.detach().numpy() if _is_torch(value) else value)
    except (TypeError, ValueError) as error:
        raise FusetuneError(f"input {spec.name!r} is not a CPU array: {error}") from error
    if array.shape != spec.shape:
        raise FusetuneError(
            f"input {spec.name!r} has shape {array.shape}, but this module was built for "
            f"{spec.shape}; rebuild with --input {spec.name}={','.join(map(str, array.shape))}"
        )
    if array.dtype != spec.dtype:
        raise FusetuneError(
            f"input {spec.name!r} has dtype {array.dtype}, but this module was built for "
            f"{spec.dtype}; convert it first"
        )
    if spec.index_range is not None and array.size:
        low, high = spec.index_range
        if array.min() < low or array.max() >= high:
            raise FusetuneError(
                f"input {spec.name!r} holds values from {array.min()} to {array.max()}, but it "
                f"indexes a table and must lie from {low} to {high - 1}"
            )
    return aligned(array)
