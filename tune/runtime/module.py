"""A built model, loaded and ready to call."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, Self, cast

import numpy as np

from fusetune.core.arrays import Array, from_stored, numpy_dtype, stored_dtype, to_torch
from fusetune.core.entries import CALL, ENCODE, SOURCE, STEP
from fusetune.core.errors import FusetuneError
from fusetune.core.nested import is_nested
from fusetune.core.signature import TensorSpec
from fusetune.core.size import Range, spelled_ranges
from fusetune.formats.manifest import (
    Decoder,
    Kernel,
    Manifest,
    Variant,
)
from fusetune.runtime.barrier import barrier
from fusetune.runtime.inputs import by_name, flattened, host_array, is_on_a_gpu, is_torch, shape_of
from fusetune.runtime.keeper import Keeper, step_all
from fusetune.runtime.lengths import trimmed
from fusetune.runtime.loaders import Executor, StatefulExecutor
from fusetune.runtime.picker import VariantPicker, first_of
from fusetune.runtime.written import require_writable, write_back
from fusetune.system.files import replacing

if TYPE_CHECKING:
    from fusetune.text.generate import Reply, Stream

_Packing = Callable[[Sequence[Any]], Any]
"""Gives a call's outputs the form in which they are returned."""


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
        self._origin: Module | None = None
        self._spare = deque[Keeper](maxlen=manifest.decoder.batch if manifest.decoder else 0)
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

    def step(self, instances: Sequence[Instance], ids: Any) -> Any:
        """Give each of a decoder's instances one token, reading the weights once for all of them.

        `ids` is (n, 1), and the logits are (n, vocabulary). If it raises, no instance has changed.
        """
        batch, instances, module = self._decoding().batch, list(instances), self._module
        if not all(isinstance(x, Instance) and x._module is module for x in instances):
            raise FusetuneError("a step takes a list of this module's own instances")
        if not 1 <= len(instances) <= batch:
            raise FusetuneError(
                f"got {len(instances)} instances, and a step of this module takes from 1 to {batch}"
                + "; build it with a larger --batch" * bool(instances)
            )
        if (shape := shape_of(ids)) != (len(instances), 1):
            raise FusetuneError(
                f"this step takes ids of the shape ({len(instances)}, 1), not {shape}"
            )
        if len(instances) == 1:
            return instances[0](ids)
        keepers = [each._conversation for each in instances]
        own = cast(StatefulExecutor, module._runnable())
        return step_all(keepers, own, lambda others: module._results([ids, *others], {}, STEP)[0])

    def generate(self, prompt: Any, **options: Any) -> Any:
        """Return a decoder's reply, with its `text`, `tokens` and `stop`, or a list for a list.

        A prompt is text, chat messages, token ids or an encoder's input. `options` are those of
        `fusetune generate`.
        """
        from fusetune.text.generate import answer_together
        from fusetune.text.request import is_batch

        is_one = not is_batch(prompt)
        if self._origin and is_one:
            return self.stream(prompt, **options).finish()
        replies = list(map(partial(self._reply, options=options), [prompt] if is_one else prompt))
        seats = [self._spare_instance() for _ in replies[: self._decoding().batch]]
        answers = answer_together(replies, seats, Instance._logits_after, self.step)
        self._spare += (each._conversation for each in seats)
        return answers[0] if is_one else answers

    def _spare_instance(self) -> Instance:
        """Touching new memory would take as long as several tokens."""
        try:
            keeper = self._spare.pop()
        except IndexError:
            return self.instance()
        keeper.start_over()
        return Instance(self, keeper)

    def stream(self, prompt: Any, **options: Any) -> Stream:
        """Like `generate` for one prompt, giving each piece of text as it comes."""
        from fusetune.text.generate import Stream

        return Stream(self._reply(prompt, options), as_instance(self)._logits_after)

    def _reply(self, prompt: Any, options: Mapping[str, Any]) -> Reply:
        from fusetune.text.request import start

        source = first_of(self.variants, ENCODE).whole if self._decoding().source else None
        return start(self._decoding(), source, prompt, **options)

    @property
    def _module(self) -> Module:
        """That of which this is an instance, or else itself."""
        return self._origin or self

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

    def _results(
        self, values: Sequence[Any], into: Mapping[int, Any], entry: str = CALL
    ) -> list[Any]:
        executor = self._executor or self._runnable()
        number, variant = self._picker.pick(values, entry)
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

    def __init__(self, module: Module, keeper: Keeper | None = None) -> None:
        vars(self).update(vars(module), _origin=module._module)
        if self.state and not keeper:
            with barrier():
                keeper = Keeper(
                    cast(StatefulExecutor, module._runnable()).instance(), self._manifest
                )
            keeper.reset()
        self._keeper = keeper
        self._executor = keeper.executor if keeper else self._executor

    def reset(self) -> None:
        """Go back to the state that a new instance has."""
        if self._keeper:
            self._keeper.reset()

    @property
    def _conversation(self) -> Keeper:
        self._decoding()
        assert self._keeper is not None
        return self._keeper

    @property
    def length(self) -> int:
        """The count of the tokens that a decoder holds."""
        return self._conversation.progress.tokens

    def fork(self) -> Self:
        """Return one that goes on from the same state, by itself."""
        return self.__copy__()

    def rewind(self, count: int) -> None:
        """Have a decoder forget its last tokens."""
        self._conversation.rewind(count)

    def encode(self, source: Any) -> None:
        """Have an encoder-decoder read a source, and begin a new conversation about it."""
        if not self._decoding().source:
            raise FusetuneError("this decoder has no encoder; call it with its tokens")
        self._conversation.refuse_reentry()
        self._encode(source)

    def _encode(self, source: Any) -> None:
        _, variant = self._picker.pick([source], ENCODE)
        if not is_on_a_gpu(source):
            host_array(variant.inputs[0], source)
        length = variant.sizes.get(SOURCE, self._decoding().source)
        self._conversation.encode(length, partial(self._results, [source], {}, ENCODE))

    def _logits_after(self, tokens: Array, source: Array | None) -> Array:
        """Come to hold just these, reading only those that it does not begin with."""
        with barrier(), (own := self._conversation).turn():
            if source is not None and source is not own.known_source:
                self._encode(source)
                own.known_source = source
            new = tokens[None, own.keep_start_of(tokens[:-1]) :]
            (logits,) = own.call(new, partial(self._results, [new], {}))[0]
            own.known = tokens
            return np.asarray(logits)

    def __copy__(self) -> Self:
        other = type(self)(self)
        if self._keeper and other._keeper:
            self._keeper.fill(other._keeper)
        return other

    def _compute(
        self, values: Sequence[Any], packed: _Packing, into: Mapping[int, Any] = {}
    ) -> Any:
        if (keeper := self._keeper) is None:
            return super()._compute(values, packed, into)
        keeper.refuse_reentry()
        ids = values[0] if self._manifest.decoder else None
        return keeper.call(ids, lambda: packed(self._results(values, into)))


def as_instance(module: Module) -> Instance:
    return module if isinstance(module, Instance) else module.instance()
