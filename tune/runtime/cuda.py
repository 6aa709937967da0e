"""Running a module on a GPU, from arrays on the host or on that GPU."""

from __future__ import annotations

import copy
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import tvm_ffi

from fusetune.core.arrays import stored_dtype
from fusetune.core.entries import STEP
from fusetune.core.errors import FusetuneError, summarize
from fusetune.formats.manifest import Variant
from fusetune.runtime.cuda_context import check_process, start_cuda, working_on
from fusetune.runtime.cuda_launchers import GraphLauncher, Launcher, SingleLauncher
from fusetune.runtime.cuda_outputs import output_pool
from fusetune.runtime.cuda_retirement import free_retired, retire
from fusetune.runtime.inputs import check_resident, is_on_a_gpu, is_torch, lendable

_DEFAULT_STREAM, _DLPACK_DEFAULT_STREAM = 0, 1
_HOST, _TORCH, _DLPACK = range(3)
"""Where an input is: on the host, or on the GPU as torch's tensor or as any other."""

_Call = tuple[int, list[Any], list[Any]]
"""A stream, the inputs and the outputs."""


def _place(value: Any) -> int:
    if not isinstance(value, tvm_ffi.Tensor) and is_torch(value):
        return _TORCH if value.is_cuda else _HOST
    return _DLPACK if is_on_a_gpu(value) else _HOST


def _failure(error: Exception) -> FusetuneError:
    """The launcher raises IndexError and ValueError for the caller's mistakes."""
    if isinstance(error, RuntimeError):
        return FusetuneError(f"the GPU failed with {summarize(error)}")
    return FusetuneError(str(error))


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise _failure(error) from error


class CudaExecutor:
    """Picks a call's stream, and makes its outputs where its inputs are."""

    def __init__(
        self,
        file: BinaryIO,
        variants: Sequence[Variant],
        index: int,
        defers_checks: bool,
        *,
        has_launcher: bool,
    ) -> None:
        self._index, self._device, self._defers_checks = index, start_cuda(index), defers_checks
        free_retired()
        with working_on(index), _reporting():
            self._launcher: Launcher = (
                GraphLauncher(file, index, defers_checks)
                if has_launcher
                else SingleLauncher(file, index, variants)
            )
        weakref.finalize(self, retire, self._launcher).atexit = False
        self._pool = output_pool(index)
        self._lengths = [each.results[len(each.outputs) :] for each in variants]

    @property
    def _graphs(self) -> GraphLauncher:
        """No module that is too old to have one has state, or is verified."""
        assert isinstance(self._launcher, GraphLauncher)
        return self._launcher

    def instance(self) -> CudaExecutor:
        check_process()
        other = copy.copy(self)
        with working_on(self._index), _reporting():
            other._launcher = self._graphs.sibling()
        weakref.finalize(other, retire, other._launcher).atexit = False
        return other

    def reset(self) -> None:
        check_process()
        with _reporting():
            self._graphs.reset()

    def mark(self) -> None:
        self._graphs.mark()

    def undo(self) -> None:
        check_process()
        with _reporting():
            self._graphs.undo()

    def fill(self, new: CudaExecutor) -> None:
        with _reporting():
            self._graphs.fill(new._graphs)

    def setter(self, offset: int) -> Callable[[int], None] | None:
        check_process()
        own = self._graphs.setter(offset)
        return own and _reporting()(own)

    def state_address(self) -> int:
        return self._graphs.state_address()

    def synchronize(self) -> None:
        check_process()
        with _reporting():
            self._launcher.wait()

    def read_margins(self) -> None:
        self._graphs.read_margins()

    def instrument(self, hook: Callable[..., None]) -> None:
        device = self._device

        def after_waiting(*step: Any) -> None:
            device.sync()
            hook(*step)

        self._launcher.observe(after_waiting)

    def run(
        self, number: int, variant: Variant, values: Sequence[Any], into: Mapping[int, Any] = {}
    ) -> list[Any]:
        """From host arrays, return NumPy's. From arrays on the GPU, return without waiting, unless
        there are indices to check or lengths to learn.
        """
        check_process()
        # The runtime itself gives a step's other inputs, on the host.
        places = list(map(_place, values[:1] if variant.entry == STEP else values))
        try:
            if _HOST in places or not places:
                stream, inputs, outputs = self._from_host(variant, values, places)
            elif _TORCH in places:
                stream, inputs, outputs = self._from_torch(variant, values)
            else:
                stream = tvm_ffi.get_raw_stream(self._device)
                inputs = [_borrowed(each, stream) for each in values]
                outputs = self._pool.take(variant, stream, self._launcher.captured)
            for spec in self._lengths[number]:
                outputs.append(np.empty(spec.shape, spec.dtype))
            if self._launcher.run(number, stream, *inputs, *outputs):
                self._warn_of_captured_checks(variant)
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, ValueError) and _HOST not in places:
                for spec, value in zip(variant.inputs, values[: len(places)], strict=False):
                    check_resident(spec, _described(value), self._index)
            raise _failure(error) from error
        return outputs

    def _from_host(self, variant: Variant, values: Sequence[Any], places: Sequence[int]) -> _Call:
        names = {place == _HOST: s.name for s, place in zip(variant.inputs, places, strict=False)}
        if len(names) > 1:
            raise FusetuneError(
                f"input {names[False]!r} is on the GPU and {names[True]!r} is not; put them in one "
                "place"
            )
        inputs = list(map(lendable, variant.inputs, values))
        outputs = [np.empty(spec.shape, stored_dtype(spec.dtype)) for spec in variant.outputs]
        return _DEFAULT_STREAM, inputs, outputs

    def _from_torch(self, variant: Variant, values: Sequence[Any]) -> _Call:
        """Outputs from torch's allocator follow its rules for streams and captures."""
        torch, index = sys.modules["torch"], self._index
        # As in Triton and Inductor: `torch.cuda.current_stream` would take most of a call's time.
        stream = torch._C._cuda_getCurrentRawStream(index)
        inputs = [v.contiguous() if is_torch(v) else _borrowed(v, stream) for v in values]
        device = torch.device("cuda", index)
        outputs = [
            torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
            for spec in variant.outputs
        ]
        return stream, inputs, outputs

    def _warn_of_captured_checks(self, variant: Variant) -> None:
        has_checks = variant.checks or any(spec.index_range for spec in variant.inputs)
        if has_checks and not self._defers_checks:
            warnings.warn(
                "a replay of this graph cannot report a bad index by itself; the module's next "
                "call or its synchronize() will. Load it with check_indices='deferred' to agree",
                stacklevel=5,
            )


def _borrowed(value: Any, stream: int) -> Any:
    """Return an array that is on the GPU as TVM's tensor, ready for work on `stream`."""
    if isinstance(value, tvm_ffi.Tensor | np.ndarray):
        return value
    return tvm_ffi.from_dlpack(value.__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM))


def _described(value: Any) -> Any:
    return _borrowed(value.detach().contiguous() if is_torch(value) else value, _DEFAULT_STREAM)
