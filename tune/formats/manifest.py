"""A module's description of itself, and the trailer in which its file carries it.

    | shared library | manifest, as JSON | its length | SHA-256 of all before | magic |

The dynamic loader ignores the trailer, so stock TVM loads the file, and we can check it before
any of its code runs.
"""

from __future__ import annotations

import hashlib
import json
import os
from bisect import bisect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, BinaryIO, get_args, get_origin, get_type_hints

from fusetune.core.device import BFLOAT16_PAIRS, Device, Rates, device_from_json
from fusetune.core.entries import CALL
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.signature import Check, TensorSpec
from fusetune.core.size import Range, Size, at, region_of
from fusetune.core.view import Shape
from fusetune.formats.generation import Generation

FORMAT = 3
"""The latest. A module states the earliest that holds all it needs, for older releases' sake."""
_WITHOUT_REGIONS = 2
POSITION_MARK = "@"
"""In a variant with loops, an observer gets this after a kernel's name, and then its position."""
_MAGIC = b"FUSETUNE"
_LENGTH_BYTES, _DIGEST_BYTES = 8, 32
_FOOTER_BYTES = _LENGTH_BYTES + _DIGEST_BYTES + len(_MAGIC)


@dataclass(frozen=True)
class Kernel:
    """One call of a fused function. `time_ms` is an estimate unless `origin` is `measured`.

    At best, it would do its `flops` at `peak_gflops`, and read only `cold_bytes` from main memory.
    `grids` has the blocks and the threads of each of its `launches`. All that is for one run, and
    loops make it about `repeats` times.
    """

    name: str
    ops: tuple[str, ...]
    launches: int
    origin: str
    template: str
    knobs: Mapping[str, int]
    time_ms: float
    flops: int
    traffic_bytes: int
    layers: tuple[str, ...] = ()
    peak_gflops: float = 0
    cold_bytes: int = 0
    grids: tuple[tuple[int, int], ...] = ()
    repeats: int = 1

    def limit_ms(self, device: Device, rates: Rates) -> float:
        """Return its least time at these rates, or 0 where that is not known."""
        if not self.peak_gflops:
            return 0
        peak = 1e9 * self.peak_gflops * rates.flops / Rates.nominal(device).flops
        moving = rates.moving_seconds(self.traffic_bytes, self.cold_bytes)
        return 1e3 * max(self.flops / peak, moving)


@dataclass(frozen=True)
class Switch:
    """The kernels that take turns at one call. Each runs once `measure` has reached its start."""

    measure: int
    starts: tuple[int, ...]
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Formulas:
    """A variant's fields, with a `Size` in the place of each integer that follows its ranges."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    checks: tuple[Check, ...]
    switches: tuple[Switch, ...]


@dataclass(frozen=True)
class Whole:
    """The `ranges` that were asked for, and the `inputs` with those in their shapes."""

    ranges: tuple[Range, ...]
    inputs: tuple[TensorSpec, ...]

    def axis_of(self, name: str) -> tuple[int, int]:
        """Return the first input, and its axis, whose length is a call's size in this range."""
        size = next(each.size for each in self.ranges if each.name == name)
        shapes = enumerate(spec.shape for spec in self.inputs)
        return next((n, shape.index(size)) for n, shape in shapes if size in shape)


@dataclass(frozen=True)
class Variant:
    """The model at one set of `sizes`, which the library's `function` computes.

    It returns the `results`, and if there are `checks`, one more tensor: the least and the greatest
    value of each.

    One with `ranges` takes any size in them. Its other fields then describe it at typical sizes. It
    has no `function`, and nor has any in a module with state.

    Where the source branches on its sizes, each variant takes a region that is `part_of` what was
    asked for. It has no `function` either, and its `ranges` leave out those of a single size.

    A decoder's variants may belong to different entry points, which `fusetune.core.entries` names.
    """

    function: str
    sizes: Mapping[str, int]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    kernels: tuple[Kernel, ...]
    checks: tuple[Check, ...]
    ranges: tuple[Range, ...] = ()
    formulas: Formulas | None = None
    part_of: Whole | None = None
    entry: str = CALL

    @property
    def whole(self) -> Whole:
        return self.part_of or Whole(self.ranges, self.general.inputs)

    @property
    def region(self) -> tuple[Range, ...]:
        """What it takes of each of the whole ranges, which may be a single size."""
        return region_of(self.whole.ranges, self.ranges, self.sizes)

    def regions_among(self, variants: Sequence[Variant]) -> list[Variant]:
        """Return those that share out its whole ranges. It is one of them."""
        return [v for v in variants if v.part_of == self.part_of] if self.part_of else [self]

    @property
    def general(self) -> Variant:
        """The same, with formulas in its inputs, outputs and checks."""
        if (own := self.formulas) is None:
            return self
        return replace(self, inputs=own.inputs, outputs=own.outputs, checks=own.checks)

    def at(self, sizes: Mapping[str, int]) -> Variant:
        """Return it with the inputs, outputs and checks that it has at other sizes."""
        general, sizes = self.general, {**self.sizes, **sizes}
        inputs, outputs, checks = at((general.inputs, general.outputs, general.checks), sizes)
        return replace(self, sizes=sizes, inputs=inputs, outputs=outputs, checks=checks)

    def running_kernels(self) -> tuple[Kernel, ...]:
        """Return those that a call at its `sizes` runs. Times and grids are at tuned sizes."""
        if self.formulas is None:
            return self.kernels
        switches = at(self.formulas.switches, self.sizes)
        return tuple(each.kernels[bisect(each.starts, each.measure) - 1] for each in switches)

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        """The outputs, and then a vector with the true length of each that has a `length_axis`."""
        count = sum(spec.length_axis is not None for spec in self.outputs)
        return (*self.outputs, TensorSpec("lengths", (count,), "int64")) if count else self.outputs


@dataclass(frozen=True)
class StoredWeights:
    """One constant as the module holds it, packed for the `kernels` that read it.

    `sources` are the source model's names for the weights that it was computed from.
    """

    sources: tuple[str, ...]
    kernels: tuple[str, ...]
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Decoder:
    """What makes a module a language model's decoder. It holds up to `context` tokens.

    `tokenizer` is empty, or what `fusetune.formats.tokenizer` packed. A step takes up to `batch`
    conversations. With an encoder, there is room for `source` keys.
    """

    context: int
    end_tokens: tuple[int, ...] = ()
    tokenizer: str = field(default="", repr=False)
    generation: Generation = field(default_factory=Generation, repr=False)
    batch: int = 1
    source: int = 0
    closes_up: bool = False
    """Whether its text loses the space before punctuation."""


@dataclass(frozen=True)
class Manifest:
    variants: tuple[Variant, ...]
    device: Device
    versions: Mapping[str, str]
    ptx_release: int = 0
    """The CUDA release that wrote a GPU module's PTX, as the driver counts: 13020 for 13.2."""
    dependent_launch: bool = False
    format: int = _WITHOUT_REGIONS
    weights: tuple[StoredWeights, ...] = ()
    state: tuple[TensorSpec, ...] = ()
    """What each instance keeps from one call to the next. All variants share it."""
    decoder: Decoder | None = None
    launcher: bool = False
    """Every module has one, but older manifests do not say whether theirs has."""
    journaled: tuple[str, ...] = ()
    """The names of the state that a call need not set aside, since the launcher can undo it."""
    source_error: float | None = None
    """See `Module.source_error`."""

    @property
    def has_cpu_launcher(self) -> bool:
        """An older module for a CPU has one only where TVM's machine could not run it."""
        return self.launcher or bool(self.state) or any(each.whole.ranges for each in self.variants)


def format_for(variants: Sequence[Variant], device: Device) -> int:
    """A release that knows no regions would take the first for the whole. Nor would it write into
    an input, look whether the processor has bfloat16, or tell entry points apart.
    """
    writes = any(spec.replaces is not None for spec in variants[0].outputs)
    is_new = writes or BFLOAT16_PAIRS in device.extensions
    return FORMAT if is_new or any(v.part_of or v.entry for v in variants) else _WITHOUT_REGIONS


def append_manifest(path: Path, manifest: Manifest) -> None:
    text = json.dumps(asdict(manifest)).encode()
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
        file.write(_digest(file, file.tell()) + _MAGIC)


def retime_kernels(path: Path, times_ms: Mapping[str, float]) -> None:
    """Have a module's manifest give these measured times, by the kernels' names."""

    def retimed(value: Any) -> Any:
        if isinstance(value, Kernel) and value.name in times_ms:
            return replace(value, origin="measured", time_ms=times_ms[value.name])
        if isinstance(value, Manifest | Variant | Formulas | Switch):
            return replace(
                value, **{f.name: retimed(getattr(value, f.name)) for f in fields(value)}
            )
        return tuple(map(retimed, value)) if isinstance(value, tuple) else value

    append_manifest(path, retimed(remove_manifest(path)))


def remove_manifest(path: Path) -> Manifest:
    """Undo `append_manifest`, and return what was removed."""
    file, manifest = open_checked(path)
    with file:
        end = file.seek(-_FOOTER_BYTES, os.SEEK_END)
        os.truncate(path, end - int.from_bytes(file.read(_LENGTH_BYTES), "little"))
    return manifest


def open_checked(path: Path) -> tuple[BinaryIO, Manifest]:
    """Open a module, check that it is whole, and read its manifest. The caller closes the file."""
    try:
        with ExitStack() as on_failure:
            if path.exists() and not path.is_file():
                raise FusetuneError(f"cannot read the module {path}: it is not a file")
            file = on_failure.enter_context(path.open("rb"))
            manifest = _read(file, str(path))
            on_failure.pop_all()
    except OSError as error:
        raise FusetuneError(f"cannot read the module {path}: {error.strerror}") from error
    return file, manifest


def _read(file: BinaryIO, name: str) -> Manifest:
    end = file.seek(0, os.SEEK_END) - _FOOTER_BYTES
    file.seek(max(end, 0))
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    digest = file.read(_DIGEST_BYTES)
    if end < 0 or file.read() != _MAGIC:
        raise FusetuneError(
            f"{name} has no fusetune manifest: it is another kind of file, or it was cut short "
            "or stripped; copy or build the module again"
        )
    if length > end or digest != _digest(file, end + _LENGTH_BYTES):
        raise FusetuneError(f"{name} fails its checksum; copy or build the module again")
    file.seek(end - length)
    try:
        data = json.loads(file.read(length))
        if data["format"] > FORMAT:
            raise FusetuneError(
                f"{name} has module format {data['format']}, and this fusetune reads up to "
                f"{FORMAT}; upgrade fusetune"
            )
        manifest: Manifest = _rebuilt(Manifest, data)
        return manifest
    except (KeyError, TypeError, ValueError) as error:
        raise FusetuneError(
            f"cannot read the manifest of {name} ({summarize(error)}); if a newer fusetune wrote "
            "it, upgrade this one"
        ) from error


def _rebuilt(kind: Any, value: Any) -> Any:
    """Undo `asdict` and JSON, by the annotation `kind`.

    A field that is missing gets its default, and an unknown one is passed over. So a field with a
    default can be added to any of the classes above, and modules of all releases still open.
    """
    if kind == Device:
        return device_from_json(value)
    if isinstance(value, dict) and kind in (int, None):
        return Size.from_json(value)
    if isinstance(value, dict) and get_origin(kind) is UnionType:
        kind = get_args(kind)[0]
    if isinstance(kind, type) and is_dataclass(kind):
        types = _field_types(kind)
        return kind(**{name: _rebuilt(types[name], value[name]) for name in types.keys() & value})
    if isinstance(value, list):
        item = get_args(kind)[0] if get_origin(kind) is tuple else None
        return tuple(_rebuilt(item, each) for each in value)
    return value


_field_types = cache(get_type_hints)


def _digest(file: BinaryIO, length: int) -> bytes:
    file.seek(0)
    digest = hashlib.sha256()
    while length > 0 and (block := file.read(min(length, 1 << 20))):
        digest.update(block)
        length -= len(block)
    return digest.digest()
