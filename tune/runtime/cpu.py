"""Running a module on the CPU."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from math import prod
from typing import Any, BinaryIO

import numpy as np

from fusetune.core.arrays import Array, aligned_empty, stored_dtype
from fusetune.core.errors import FusetuneError
from fusetune.core.signature import TensorSpec
from fusetune.formats.manifest import Manifest, Variant
from fusetune.runtime.cpu_machine import MachineExecutor
from fusetune.runtime.cpu_state import CpuState
from fusetune.runtime.inputs import are_plain_tensors, lendable
from fusetune.runtime.library import launcher_function, open_library
from fusetune.runtime.threads import use_threads

_LARGEST_COPIED_BYTES = 1 << 15
"""Up to here, the launcher copies an output more quickly than NumPy aligns one."""
_LEAST_KEPT_BYTES, _MOST_SLACK = 1 << 20, 8
"""Smaller outputs come from malloc's own pages. None holds over 8 times the memory it needs."""
_LEAST_KEPT_TENSOR = 1 << 22
"""torch aligns its own memory, so it is the quicker way for longer."""

_loading = threading.RLock()


class _Session:
    """A launcher's memory, which lasts as long as this object."""

    def __init__(self, library: Any) -> None:
        handle = self._handle = launcher_function(library, "open")()
        self.run, self.observe, close = (
            partial(launcher_function(library, name), handle)
            for name in ("run", "observe", "close")
        )
        # Only a module with state is sure to have the first, and one with journals the others.
        found = cache(partial(launcher_function, library))
        self.reset: Callable[[], None] = lambda: found("reset")(handle)
        self.mark: Callable[[], None] = lambda: found("mark")(handle)
        self.undo: Callable[[], None] = lambda: found("undo")(handle)
        weakref.finalize(self, close).atexit = False

    def state_address(self) -> int:
        """It is the second field of launcher.c's session, and a reset fills it in."""
        return int((ctypes.c_size_t * 2).from_address(self._handle)[1])


class _Output:
    """Keeps the largest memory that a caller has let go of, since new pages are slow to touch."""

    def __init__(self) -> None:
        self._spare = deque[Array](maxlen=1)

    def new(self, spec: TensorSpec) -> Array:
        dtype, count = np.dtype(stored_dtype(spec.dtype)), prod(spec.shape)
        if (size := count * dtype.itemsize) <= _LARGEST_COPIED_BYTES:
            return np.empty(spec.shape, dtype)
        if size < _LEAST_KEPT_BYTES:
            return aligned_empty(spec.shape, dtype)
        fits = self._spare and size <= len(self._spare[0]) <= size * _MOST_SLACK
        block = self._spare.pop() if fits else None
        # Another thread may just have put a different block there.
        if block is None or len(block) < size:
            block = aligned_empty([size], np.uint8)
        # All views of this one have it as their base, so it lives as long as any of them.
        owner = np.frombuffer(block.data, dtype, count)
        weakref.finalize(owner, self._keep, block).atexit = False
        return owner.reshape(spec.shape)

    def tensor(self, spec: TensorSpec) -> Any:
        torch = sys.modules["torch"]
        dtype = getattr(torch, spec.dtype)
        if prod(spec.shape) * dtype.itemsize < _LEAST_KEPT_TENSOR:
            return torch.empty(spec.shape, dtype=dtype, device="cpu")
        return torch.from_numpy(self.new(spec))

    def _keep(self, block: Array) -> None:
        if all(len(each) < len(block) for each in list(self._spare)):
            self._spare.append(block)


class _LauncherExecutor:
    """Calls the module's own launcher, in a session with its own arena and state."""

    def __init__(self, library: Any, manifest: Manifest, threads: int) -> None:
        self._library, self._manifest, self._threads = library, manifest, threads
        self._session = _Session(library)
        self._outputs = defaultdict[int, _Output](_Output)
        self._lends_tensors = all(map(_is_plain, manifest.variants))

    def instance(self) -> _LauncherExecutor:
        return _LauncherExecutor(self._library, self._manifest, self._threads)

    def reset(self) -> None:
        try:
            self._session.reset()
        except MemoryError as error:
            raise FusetuneError(str(error)) from error

    @cached_property
    def _state(self) -> CpuState:
        return CpuState(self._session.state_address(), self._manifest)

    def mark(self) -> None:
        if self._manifest.journaled:
            self._session.mark()
        self._state.mark()

    def undo(self) -> None:
        if self._manifest.journaled:
            self._session.undo()
        self._state.undo()

    def fill(self, new: _LauncherExecutor) -> None:
        self._state.fill(new._state)

    def setter(self, offset: int) -> Callable[[int], None]:
        return partial(self._state.set, offset)

    def state_address(self) -> int:
        return self._session.state_address()

    def synchronize(self) -> None:
        """A CPU's kernel has ended when its call returns."""

    def read_margins(self) -> None:
        """The launcher reads any aligned input in place."""

    def instrument(self, hook: Callable[..., None]) -> None:
        self._session.observe(hook)

    def run(
        self, number: int, variant: Variant, values: Sequence[Any], into: Mapping[int, Any] = {}
    ) -> list[Any]:
        use_threads(self._threads)
        if self._lends_tensors and are_plain_tensors(values):
            tensors = [
                into[i] if i in into else self._outputs[i].tensor(spec)
                for i, spec in enumerate(variant.results)
            ]
            try:
                self._session.run(number, 0, *values, *tensors)
                return tensors
            except IndexError as error:
                for spec, value in zip(variant.inputs, values, strict=True):
                    lendable(spec, value)
                raise FusetuneError(str(error)) from error
            # What the launcher refuses before it starts is converted below, or refused there.
            except (ValueError, MemoryError):
                pass
        inputs = list(map(lendable, variant.inputs, values))
        outputs = [self._outputs[i].new(spec) for i, spec in enumerate(variant.results)]
        try:
            self._session.run(number, 0, *inputs, *outputs)
        except (IndexError, MemoryError) as error:
            raise FusetuneError(str(error)) from error
        return outputs


def _is_plain(variant: Variant) -> bool:
    """Python must trim outputs whose lengths vary, and tell bfloat16 from its bits."""
    types = {stored_dtype(each.dtype) for each in (*variant.inputs, *variant.outputs)}
    return variant.results == variant.outputs and "uint16" not in types


class _LauncherPerThread(_LauncherExecutor, threading.local):
    """Each calling thread gets a session."""


def start_executor(
    file: BinaryIO, manifest: Manifest, threads: int
) -> MachineExecutor | _LauncherExecutor:
    with _loading:
        library = open_library(file)
    if manifest.has_cpu_launcher:
        return _LauncherPerThread(library, manifest, threads)
    return MachineExecutor(library, manifest.variants, threads)
