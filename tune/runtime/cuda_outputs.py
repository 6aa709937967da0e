"""GPU memory for the outputs of callers that have no allocator of their own, as torch has.

An output that its owner has dropped may still be read by work that is queued on any stream. So its
memory is written again only behind a fence: an event that stands for all the work that the device
had been given by then. The GPU waits for it, and the host does not.
"""

from __future__ import annotations

import ctypes
import threading
from functools import cache, lru_cache
from math import prod
from typing import Any

import tvm
import tvm_ffi

from fusetune.core.view import Shape
from fusetune.formats.manifest import Variant
from fusetune.runtime.cuda_context import (
    exclusive,
    is_capturing,
    start_cuda,
    swap_context,
    working_on,
)
from fusetune.system import driver

# A fence holds up its stream behind all others, so one serves several dropped outputs of a kind.
_MOST_SPARE, _MOST_SPARE_BYTES = 8, 64 << 20
_FIRST_WITH_A_FENCE = 12050

_create_view = tvm.get_global_func("runtime.TVMTensorCreateView")


class _Block:
    """One allocation. Outputs are views of it, each of which counts as a reference."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        # In tvm-ffi's ABI, an object starts with the count of its strong references.
        self.references = ctypes.c_uint32.from_address(tensor.__chandle__())


class Shelf:
    """The blocks of one size."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.ready: list[_Block] = []
        self.lent: list[_Block] = []
        self._spare = self._next_count = min(max(_MOST_SPARE_BYTES // nbytes, 1), _MOST_SPARE)

    def split_dropped(self) -> list[_Block]:
        """Now and then, take those that no output refers to out of `lent`."""
        if len(self.lent) < self._next_count:
            return []
        counted = [(block, block.references.value) for block in self.lent]
        self.lent = [block for block, count in counted if count > 1]
        # A caller that keeps all its outputs must not pay for a search of them in each call.
        self._next_count = len(self.lent) + max(self._spare, len(self.lent) // 4)
        return [block for block, count in counted if count == 1]


@lru_cache(1024)
def _form(shape: Shape, dtype: str, *, is_rounded: bool) -> tuple[int, Any, Any]:
    """Return a block's bytes, and a view's shape and dtype. Ranges use only powers of two, since
    the pool would otherwise keep blocks for each size that was ever called.
    """
    kind = tvm_ffi.dtype(dtype)
    nbytes = max(1, prod(shape) * kind.itemsize)
    return 1 << (nbytes - 1).bit_length() if is_rounded else nbytes, tvm_ffi.Shape(shape), kind


class OutputPool:
    """All modules on a GPU share one. It keeps its memory, since outputs outlive their modules."""

    def __init__(self, index: int) -> None:
        self._index, self._context = index, driver.primary_context(index)
        self._lock = threading.Lock()
        self._shelves: dict[int, Shelf] = {}
        with working_on(index):
            self._fence = driver.untimed_event()

    def take(self, variant: Variant, stream: int, captured: list[Any]) -> list[Any]:
        """Return a tensor for each output, which work on `stream` may write.

        A graph writes its outputs at every replay, dropped or not. So if the stream is being
        captured, they are added to `captured`, which the caller keeps as long as the graph.
        """
        with self._lock:
            previous = swap_context(self._context)
            try:
                is_captured, tensors = is_capturing(stream), []
                for spec in variant.outputs:
                    nbytes, *form = _form(spec.shape, spec.dtype, is_rounded=bool(variant.ranges))
                    if (shelf := self._shelves.get(nbytes)) is None:
                        shelf = self._shelves[nbytes] = Shelf(nbytes)
                    if is_captured:
                        block = self._allocate(shelf)
                    else:
                        block = shelf.ready.pop() if shelf.ready else self._restock(shelf)
                    shelf.lent.append(block)
                    tensors.append(_create_view(block.tensor, *form, 0))
                if is_captured:
                    captured += tensors
                else:
                    driver.call("cuStreamWaitEvent", ctypes.c_void_p(stream), self._fence, 0)
                return tensors
            finally:
                if previous.value != self._context.value:
                    swap_context(previous)

    def _restock(self, shelf: Shelf) -> _Block:
        if not (dropped := shelf.split_dropped()):
            return self._allocate(shelf)
        try:
            with exclusive:
                self._set_fence()
        except RuntimeError:
            # Some stream is being captured, as an older module's is at each new size.
            shelf.lent += dropped
            return self._allocate(shelf)
        shelf.ready = dropped
        return dropped.pop()

    def _set_fence(self) -> None:
        """Where the driver has no such event, the host waits."""
        if driver.release() >= _FIRST_WITH_A_FENCE:
            driver.call("cuCtxRecordEvent", self._context, self._fence)
        else:
            driver.call("cuCtxSynchronize")

    def _allocate(self, shelf: Shelf) -> _Block:
        with working_on(self._index):
            return _Block(tvm.runtime.empty([shelf.nbytes], "uint8", start_cuda(self._index)))


output_pool = cache(OutputPool)
