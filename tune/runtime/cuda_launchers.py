"""The two ways in which a loaded module's kernels get onto a stream."""

from __future__ import annotations

import copy
import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import tvm
import tvm_ffi

from fusetune.core.arrays import stored_dtype
from fusetune.core.errors import FusetuneError
from fusetune.formats.manifest import Variant
from fusetune.runtime.cuda_context import is_capturing, start_cuda, working_on
from fusetune.runtime.inputs import check_indices, check_resident, checked
from fusetune.runtime.library import launcher_function, observe_machine, open_library, start_machine
from fusetune.system import driver


class _Library:
    """A file's code. All loads of one file must share it: the loader maps a file only once, and its
    host functions would look for their kernels in the last load, even once that is gone.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.code = open_library(file)


_libraries: WeakValueDictionary[tuple[int, int], _Library] = WeakValueDictionary()


def _library(file: BinaryIO) -> _Library:
    status = os.fstat(file.fileno())
    key = status.st_dev, status.st_ino
    library = _libraries[key] = _libraries.get(key) or _Library(file)
    return library


class Launcher(ABC):
    """A module's code and weights on one GPU. Only `retire` frees them in a safe way."""

    run: Callable[..., bool]
    """Takes a variant's number, a stream, the inputs and then the outputs, each on the host or the
    GPU. Returns whether the stream was being captured."""

    def __init__(self, file: BinaryIO, index: int) -> None:
        self.index, self._library = index, _library(file)
        kinds = tvm_ffi.DLDeviceType
        self.machine = start_machine(self._library.code, (kinds.kDLCUDA, index), (kinds.kDLCPU, 0))
        self.captured: list[Any] = []
        """Outputs that a graph of the caller's writes."""

    def try_to_free(self) -> bool:
        """Drop TVM's objects now, and not whenever the last reference to this one goes."""
        if is_closed := self.try_to_close():
            index = self.index
            vars(self).clear()
            self.index = index
        return is_closed

    @abstractmethod
    def observe(self, hook: Callable[..., None]) -> None:
        """From now on launch the kernels singly, and show each to `hook` before and after."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for all calls so far."""

    @abstractmethod
    def try_to_close(self) -> bool:
        """Return False, and stay open, while a graph of the caller's needs the module."""


class GraphLauncher(Launcher):
    """Leaves all to the launcher inside the module, which backends/cuda/launcher holds."""

    def __init__(self, file: BinaryIO, index: int, defers_checks: bool) -> None:
        super().__init__(file, index)
        self._defers_checks = defers_checks
        self._open()

    def _open(self) -> None:
        self._session = self._function("open")(self.machine, self.index, self._defers_checks)
        self.run, self.captured = partial(self._function("run"), self._session), []
        self._state = 0
        self._copies = self._library.code.implements_function("fusetune_copy", query_imports=True)
        """An older module's launcher cannot copy its state."""
        self.mark, self.undo = (
            partial(self._function(name), self._session) if self._copies else lambda: None
            for name in ("mark", "undo")
        )

    def sibling(self) -> GraphLauncher:
        """Return another session on the same weights."""
        other = copy.copy(self)
        other._open()
        return other

    def reset(self) -> None:
        self._function("reset")(self._session)

    def read_margins(self) -> None:
        self._function("read_margins")(self._session)

    def fill(self, new: GraphLauncher) -> None:
        if not self._copies:
            raise FusetuneError(
                "this module was built by an earlier fusetune, whose instances on a GPU cannot be "
                "copied; build it again"
            )
        self._function("copy")(self._session, new._session)

    def setter(self, offset: int) -> Callable[[int], None] | None:
        has_one = self._library.code.implements_function("fusetune_set", query_imports=True)
        return partial(self._function("set"), self._session, offset) if has_one else None

    def state_address(self) -> int:
        self._state = self._state or int(self._function("state")(self._session))
        return self._state

    def _function(self, name: str) -> Any:
        return launcher_function(self._library.code, name)

    def observe(self, hook: Callable[..., None]) -> None:
        self._function("observe")(self._session, hook)

    def wait(self) -> None:
        self._function("wait")(self._session)

    def try_to_close(self) -> bool:
        return bool(self._function("close")(self._session))


@cache
def _last_turn(index: int) -> ctypes.c_void_p:
    return driver.untimed_event()


class SingleLauncher(Launcher):
    """Has TVM's machine launch the kernels one by one, as a module of format 1 needs.

    All machines draw on one pool of TVM's, which hands out memory again as soon as the host has
    dropped it. So each call's stream waits for the call before, and no result leaves the pool.
    """

    def __init__(self, file: BinaryIO, index: int, variants: Sequence[Variant]) -> None:
        super().__init__(file, index)
        self._variants, self._device, self._was_captured = variants, start_cuda(index), False
        self._inputs = [
            [tvm.runtime.empty(s.shape, stored_dtype(s.dtype), self._device) for s in each.inputs]
            for each in variants
        ]

    def run(self, number: int, stream: int, *values: Any) -> bool:
        variant, handle = self._variants[number], ctypes.c_void_p(stream)
        tensors = [each if isinstance(each, tvm_ffi.Tensor) else _lent(each) for each in values]
        for spec, tensor in zip(variant.inputs, tensors, strict=False):
            check_resident(spec, tensor, self.index)
        with working_on(self.index), tvm_ffi.use_raw_stream(self._device, stream):
            if is_capturing(stream):
                self._was_captured = True
                self._enqueue(number, handle, tensors)
                return False
            driver.call("cuStreamWaitEvent", handle, _last_turn(self.index), 0)
            try:
                self._enqueue(number, handle, tensors)
            finally:
                driver.call("cuEventRecord", _last_turn(self.index), handle)
        return False

    def _enqueue(self, number: int, stream: ctypes.c_void_p, tensors: Sequence[Any]) -> None:
        variant, inputs = self._variants[number], self._inputs[number]
        for spec, own, given in zip(variant.inputs, inputs, tensors, strict=False):
            _copy(own, given, stream)
            if spec.index_range is not None:
                driver.call("cuStreamSynchronize", stream)
                check_indices(spec, own.numpy())
        results = list(self.machine[variant.function](*inputs))
        for output, result in zip(tensors[len(inputs) :], results, strict=False):
            _copy(output, result, stream)
        if variant.checks:
            driver.call("cuStreamSynchronize", stream)
            checked(variant, [results[-1].numpy()])

    def observe(self, hook: Callable[..., None]) -> None:
        observe_machine(self.machine, hook)

    def wait(self) -> None:
        with working_on(self.index):
            driver.call("cuEventSynchronize", _last_turn(self.index))

    def try_to_close(self) -> bool:
        """Nothing tells when a graph of the caller's is gone."""
        return not self._was_captured


def _lent(array: Any) -> Any:
    return tvm_ffi.from_dlpack(array.detach() if hasattr(array, "detach") else array)


def _copy(target: Any, source: Any, stream: ctypes.c_void_p) -> None:
    """A copy into pageable memory, such as NumPy's, returns only when it is done."""
    if nbytes := source.numel() * source.dtype.itemsize:
        addresses = (ctypes.c_void_p(each.data_ptr()) for each in (target, source))
        driver.call("cuMemcpyAsync", *addresses, ctypes.c_size_t(nbytes), stream)
