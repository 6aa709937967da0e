"""A built model, loaded and ready to call."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, Self, cast

import numpy as np

from fusetune.core.arrays import Array, from_stored, numpy_dtype, stored_dtype, to_torch
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.core.nested import is_nested
from fusetune.core.signature import TensorSpec
from fusetune.core.size import Range, spelled_ranges
from fusetune.core.state import CACHES, POSITION, lay_out_state
from fusetune.formats.manifest import (
    Decoder,
    Kernel,
    Manifest,
    Variant,
    append_manifest,
    remove_manifest,
)
from fusetune.runtime.barrier import barrier
from fusetune.runtime.inputs import by_name, flattened, is_torch
from fusetune.runtime.lengths import trimmed
from fusetune.runtime.loaders import LOADERS, Executor, StatefulExecutor, loader_for, read_module
from fusetune.runtime.picker import VariantPicker
from fusetune.runtime.written import require_writable, write_back
from fusetune.system import driver, host
from fusetune.system.files import replacing

if TYPE_CHECKING:
    from fusetune.text.generate import Stream

_Packing = Callable[[Sequence[Any]], Any]
"""Gives a call's outputs the form in which they are returned."""
_Progress = tuple[int, Callable[[], None] | None]
"""An instance's tokens, and what must still be done to its state to make it agree."""


def _by_position(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Module:
    """A model compiled for one or more sets of input shapes, or for ranges of them.

    `tune`, `build` and `load` return one. Several threads can call it at once. A module that was
    built for a device that is not here can be saved, but not called.
    """

    def __init__(
        self, file: BinaryIO, manifest: Manifest, threads: int, start: Callable[[], Executor] | str
    ) -> None:
        """`start` opens its code. A text in its place says why it cannot run here."""
        # Holding the file open lets `save` work after its path is replaced or deleted.
        self._file = file
        weakref.finalize(self, file.close)
        self._manifest = manifest
        self._threads = threads
        self._names = [spec.name for spec in self.inputs]
        self._takes_nested = any(spec.path for spec in self.inputs)
        self._gives_bits = any(spec.dtype != stored_dtype(spec.dtype) for spec in self.outputs)
        for spec in self.inputs:
            numpy_dtype(spec.dtype)
        self._has_lengths = any(each.results != each.outputs for each in manifest.variants)
        outputs = enumerate(self.outputs)
        self._replaced = {n: each.replaces for n, each in outputs if each.replaces is not None}
        self._picker = VariantPicker(manifest.variants)
        self._obstacle = start if isinstance(start, str) else None
        with barrier():
            self._executor = None if isinstance(start, str) else start()

    @property
    def variants(self) -> tuple[Variant, ...]:
        """One for each set of sizes, or region. The properties below describe the first."""
        return self._manifest.variants

    @property
    def ranges(self) -> tuple[Range, ...]:
        """Those that it was built for. `inputs` and `outputs` then have typical sizes."""
        return self.variants[0].whole.ranges

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.variants[0].inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.variants[0].outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels, in the order in which they run."""
        return self.variants[0].kernels

    @property
    def device(self) -> str:
        """What the module was built for."""
        return str(self._manifest.device)

    @property
    def threads(self) -> int:
        """The CPU threads that a call uses."""
        return self._threads

    @property
    def source_error(self) -> float | None:
        """Its relative error against the model as it was given, if the build lowered its precision
        or rounded its weights, and could run it.
        """
        return self._manifest.source_error

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on inputs given by position or name. Return one output, or a tuple of several.

        An argument that was a list, tuple or dict of tensors at build time is given so again. One
        that the model writes into is changed.
        """
        values: Sequence[Any] = args
        if self._takes_nested and any(map(is_nested, (*args, *kwargs.values()))):
            values = flattened(self.inputs, args, kwargs)
        elif kwargs or len(args) != len(self._names):
            values = self._in_order(by_name(self._names, args, kwargs))
        if not self._replaced:
            return self._compute(values, _by_position)
        for position in self._replaced.values():
            require_writable(self.inputs, values, position)
        into = {output: values[position] for output, position in self._replaced.items()}
        return self._compute(values, lambda outputs: _by_position(write_back(into, outputs)), into)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on inputs by name. The outputs are where the inputs are, on the host or the GPU.

        They are torch tensors if any input is, else NumPy's on the host and DLPack's on the GPU. No
        input is changed: the new values of one that the model writes into are an output.
        """
        outputs: dict[str, Any] = self._compute(self._in_order(inputs), self._by_name)
        return outputs

    def _by_name(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return {spec.name: array for spec, array in zip(self.outputs, arrays, strict=True)}

    def _in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        if not isinstance(inputs, Mapping):
            raise FusetuneError(
                f"run takes a dict of {self._names}, not a {type(inputs).__name__}; for inputs by "
                "position, call the module itself"
            )
        if inputs.keys() != set(self._names):
            raise FusetuneError(
                f"got the inputs {list(inputs)}, but this module takes {self._names}"
            )
        return [inputs[name] for name in self._names]

    @property
    def state(self) -> tuple[TensorSpec, ...]:
        """What an instance keeps from one call to the next."""
        return self._manifest.state

    @property
    def decoder(self) -> Decoder | None:
        """Its `context` and `end_tokens`, if it was built with a context."""
        return self._manifest.decoder

    def instance(self) -> Instance:
        """Return an object that is called like the module, and has state of its own."""
        return Instance(self)

    def generate(self, prompt: Any, **options: Any) -> Any:
        """Return a decoder's reply, with its `text`, `tokens` and `stop`, or a list for a list.

        A prompt is text, chat messages or token ids. `options` are those of `fusetune generate`.
        """
        from fusetune.text.request import is_batch

        if not is_batch(prompt):
            return self.stream(prompt, **options).finish()
        own = as_instance(self)
        return [each.finish() for each in [own.stream(one, **options) for one in prompt]]

    def stream(self, prompt: Any, **options: Any) -> Stream:
        """Like `generate` for one prompt, giving each piece of text as it comes."""
        from fusetune.text.request import start

        return start(self._decoding(), as_instance(self)._logits_after, prompt, **options)

    def _decoding(self) -> Decoder:
        if self.decoder is None:
            raise FusetuneError("this module is not a decoder; build the model with --context N")
        return self.decoder

    def _runnable(self) -> Executor:
        if self._executor is None:
            raise FusetuneError(f"this module {self._obstacle}")
        return self._executor

    def _compute(
        self, values: Sequence[Any], packed: _Packing, into: Mapping[int, Any] = {}
    ) -> Any:
        """`into` has arrays that may serve as some of the outputs, by their positions."""
        if self._manifest.state:
            raise FusetuneError(
                "this module keeps state from one call to the next; call module.instance(), and "
                "then call that"
            )
        with barrier():
            return packed(self._results(values, into))

    def _results(self, values: Sequence[Any], into: Mapping[int, Any]) -> list[Any]:
        executor = self._executor or self._runnable()
        number, variant = self._picker.pick(values)
        arrays = executor.run(number, variant, values, into)
        if self._has_lengths:
            arrays = trimmed(variant.outputs, arrays)
        if not arrays or type(arrays[0]) is not np.ndarray:
            return arrays
        if self._gives_bits:
            arrays = list(map(from_stored, arrays, (spec.dtype for spec in variant.outputs)))
        return list(map(to_torch, arrays)) if any(map(is_torch, values)) else arrays

    def synchronize(self) -> None:
        """Wait for this module's calls on a GPU, and report a bad index that none has reported."""
        if self._executor is not None:
            with barrier():
                self._executor.synchronize()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module to one self-contained file."""
        with replacing(Path(path).expanduser()) as target:
            while block := os.pread(self._file.fileno(), 1 << 22, target.tell()):
                target.write(block)

    def __copy__(self) -> Self:
        """A module never changes, so it is its own copy."""
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a fusetune module is native code, and neither it nor an instance can be pickled; "
            "write it with save(path), and call fusetune.load(path) in the other process"
        )

    def __repr__(self) -> str:
        def listed(specs: tuple[TensorSpec, ...]) -> str:
            return ", ".join(f"{s.name}: {s.dtype}{list(s.shape)}" for s in specs)

        first, ranges = self.variants[0], "".join(f", {each}" for each in self.ranges)
        inputs, outputs = listed(first.whole.inputs), listed(first.general.outputs)
        if first.part_of:
            outputs += f" at {spelled_ranges(first.region)}"
            ranges += f" in {len(first.regions_among(self.variants))} regions"
        return f"<fusetune.Module ({inputs}) -> ({outputs}){ranges}>"


class Instance(Module):
    """One run of a module with state, as one stream or one conversation is.

    It shares the weights with the module's other instances. Its calls take turns, and one that
    raises leaves the state as it was. A copy goes on from the same state, by itself.
    """

    def __init__(self, module: Module) -> None:
        vars(self).update(vars(module), _module=getattr(module, "_module", module))
        self._lock: Any = threading.RLock()
        # A signal can stop any step, so this is replaced as a whole and before the state changes.
        self._progress: _Progress = 0, None
        self._known: Array = np.zeros(0, np.int64)
        """The tokens that it begins with, as far as `generate` has given them."""
        with barrier():
            shared = cast(StatefulExecutor, module._runnable()) if self.state else None
            self._own = shared.instance() if shared else None
        self._executor = self._own or self._executor
        self.reset()

    def reset(self) -> None:
        """Go back to the state that a new instance has."""
        if self._own:
            with barrier(), self._turn():
                self._go_back(0, self._own.reset)

    def _go_back(self, tokens: int, change: Callable[[], None]) -> None:
        self._known = self._known[:tokens]
        self._progress = tokens, change
        self._settle()

    @property
    def length(self) -> int:
        """The count of the tokens that a decoder holds."""
        self._decoding()
        return self._progress[0]

    def fork(self) -> Self:
        """Return one that goes on from the same state, by itself."""
        return self.__copy__()

    def rewind(self, count: int) -> None:
        """Have a decoder forget its last tokens."""
        self._decoding()
        with barrier(), self._turn():
            tokens = self._settle()
            if not (isinstance(count, int | np.integer) and 0 <= count <= tokens):
                raise FusetuneError(f"it holds {tokens} token(s), so it cannot rewind by {count!r}")
            if (move := self._mover) is None:
                raise FusetuneError(
                    "this decoder keeps other state than its cache, or was built for a GPU by an "
                    "earlier fusetune, so it cannot rewind; reset it, or build it again"
                )
            self._go_back(left := tokens - int(count), partial(move, left))

    @property
    def _mover(self) -> Callable[[int], None] | None:
        """What sets a decoder's position, if that is all that has to go back."""
        places = zip(self.state, lay_out_state(self.state), strict=True)
        others = {spec.name: place for spec, place in places if not spec.name.startswith(CACHES)}
        is_alone = others.keys() == {POSITION}
        return self._own.setter(others[POSITION].start) if self._own and is_alone else None

    def _logits_after(self, tokens: Array) -> Array:
        """Come to hold just these, reading only those that it does not begin with."""
        with barrier(), self._turn():
            count = min(len(self._known), len(tokens) - 1, self._settle())
            shared = int(np.append(self._known[:count] == tokens[:count], False).argmin())
            if shared < self.length:
                change = self._mover if shared else None
                assert self._own is not None
                shared *= change is not None
                self._go_back(shared, partial(change, shared) if change else self._own.reset)
            (logits,) = self._in_turn([tokens[None, shared:]], _by_position, {})
            self._known = tokens
            return np.asarray(logits)

    def __copy__(self) -> Self:
        other = type(self)(self)
        if self._own and other._own:
            with barrier(), self._turn():
                other._progress = self._settle(), None
                self._own.fill(other._own)
                other._known = self._known
        return other

    def _turn(self) -> Any:
        if self._lock._is_owned():
            raise FusetuneError(
                "this instance is in the middle of a call that a signal's handler has interrupted; "
                "raise from the handler, and use the instance where that is caught"
            )
        return self._lock

    def _settle(self) -> int:
        """Return the tokens so far, once the state has just those."""
        tokens, pending = self._progress
        if pending:
            pending()
            self._progress = tokens, None
        return tokens

    def _compute(
        self, values: Sequence[Any], packed: _Packing, into: Mapping[int, Any] = {}
    ) -> Any:
        if self._own is None:
            return super()._compute(values, packed, into)
        self._turn()
        return self._in_turn(values, packed, into)

    def _in_turn(self, values: Sequence[Any], packed: _Packing, into: Mapping[int, Any]) -> Any:
        own, turn, begun, ended = self._own, self._lock, None, None
        assert own is not None
        try:
            with barrier(), turn:
                tokens = self._settle()
                added = self._tokens_in(values[0], tokens) if self._manifest.decoder else 0
                own.mark()
                self._progress = begun = tokens, own.undo
                outputs = packed(self._results(values, into))
                self._progress = ended = tokens + added, None
            return outputs
        except BaseException:
            # Whatever stops this too, the next call takes it up.
            with suppress(FusetuneError), barrier(), turn:
                if begun and self._progress is ended:
                    self._progress = begun
                self._settle()
            raise

    def _tokens_in(self, ids: Any, earlier: int) -> int:
        """Refuse those that do not fit, before anything is written."""
        assert self._manifest.decoder is not None
        shape, context = (
            tuple(getattr(ids, "shape", None) or np.shape(ids)),
            self._manifest.decoder.context,
        )
        if len(shape) != 2 or shape[0] != 1 or not shape[1]:
            raise FusetuneError(f"a decoder takes token ids of the shape (1, n), and got {shape}")
        if earlier + shape[1] > context:
            raise FusetuneError(
                f"{shape[1]} more token(s) after {earlier} would go past the context of "
                f"{context}, so none was added; call reset(), or build with a larger --context"
            )
        return int(shape[1])


def as_instance(module: Module) -> Instance:
    return module if isinstance(module, Instance) else module.instance()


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
