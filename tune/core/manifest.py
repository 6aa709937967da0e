"""A module's description of itself, and the trailer in which its file carries it.

    | shared library | manifest, as JSON | its length | SHA-256 of all before | magic |

The dynamic loader ignores the trailer, so stock TVM loads the file, and we can check it before
any of its code runs.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO

from fusetune.core.device import Device, Gpu, device_from_json
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.nested import Keys
from fusetune.core.view import Shape

FORMAT = 2
_MAGIC = b"FUSETUNE"
_LENGTH_BYTES, _DIGEST_BYTES = 8, 32


@dataclass(frozen=True)
class TensorSpec:
    """An input or output.

    All of an input that indexes a table must lie in [low, high) of `index_range`. Random values for
    one that leads to any index are drawn from `example_range`. An input that is a part of a list,
    tuple or dict has a `path`: the argument's name, and the keys within it.

    An output's length along its `length_axis` depends on the inputs' values, and `shape` gives the
    most that it can be. Its memory starts with the true elements, in row-major order.
    """

    name: str
    shape: Shape
    dtype: str
    index_range: tuple[int, int] | None = None
    example_range: tuple[int, int] | None = None
    path: Keys = ()
    length_axis: int | None = None


@dataclass(frozen=True)
class Check:
    """Integers that a module computes. Its outputs count only if they lie in [low, high)."""

    subject: str
    low: int
    high: int


@dataclass(frozen=True)
class Kernel:
    """One call of a fused function. `time_ms` is an estimate unless `origin` is `measured`."""

    name: str
    ops: tuple[str, ...]
    launches: int
    origin: str
    template: str
    knobs: Mapping[str, int]
    time_ms: float
    flops: int
    traffic_bytes: int


@dataclass(frozen=True)
class Variant:
    """The model at one set of `sizes`, which the library's `function` computes.

    It returns the `results`, and if there are `checks`, one more tensor: the least and the greatest
    value of each.
    """

    function: str
    sizes: Mapping[str, int]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    kernels: tuple[Kernel, ...]
    checks: tuple[Check, ...]

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        """The outputs, and then a vector with the true length of each that has a `length_axis`."""
        count = sum(spec.length_axis is not None for spec in self.outputs)
        return (*self.outputs, TensorSpec("lengths", (count,), "int64")) if count else self.outputs


@dataclass(frozen=True)
class Manifest:
    variants: tuple[Variant, ...]
    device: Device
    versions: Mapping[str, str]
    ptx_release: int = 0
    """The CUDA release that wrote a GPU module's PTX, as the driver counts: 13020 for 13.2."""
    dependent_launch: bool = False
    format: int = FORMAT

    @property
    def has_launcher(self) -> bool:
        """Whether the module replays its kernels as a CUDA graph by itself."""
        return isinstance(self.device, Gpu) and self.format >= 2


def append_manifest(path: Path, manifest: Manifest) -> None:
    text = json.dumps(asdict(manifest)).encode()
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
        file.write(_digest(file, file.tell()) + _MAGIC)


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
    footer_bytes = _LENGTH_BYTES + _DIGEST_BYTES + len(_MAGIC)
    end = file.seek(0, os.SEEK_END) - footer_bytes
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
        variants = tuple(map(_variant, data["variants"]))
        device = device_from_json(data["device"])
        if data["format"] == 1:
            data["ptx_release"] = _find_ptx_release(file) if isinstance(device, Gpu) else 0
            data["dependent_launch"] = False
        rest = ("versions", "ptx_release", "dependent_launch", "format")
        return Manifest(variants, device, *(data[name] for name in rest))
    except (KeyError, TypeError, ValueError) as error:
        raise FusetuneError(
            f"cannot read the manifest of {name} ({summarize(error)}); if a newer fusetune wrote "
            "it, upgrade this one"
        ) from error


def _find_ptx_release(file: BinaryIO) -> int:
    """Format 1 does not state it, but holds its PTX as text. CUDA 13.x writes PTX 9.x."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        found = re.search(rb"\.version 9\.(\d+)\n\.target sm_", contents)
        return 13000 + 10 * int(found[1]) if found else 0


def _variant(data: Mapping[str, Any]) -> Variant:
    """A field that is missing gets its default, and an unknown one is passed over."""

    def rebuilt(kind: Any, key: str) -> tuple[Any, ...]:
        names = {field.name for field in fields(kind)}
        rows = ({name: row[name] for name in names & row.keys()} for row in data[key])
        return tuple(
            kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in row.items()})
            for row in rows
        )

    return Variant(
        function=data["function"],
        sizes=data["sizes"],
        inputs=rebuilt(TensorSpec, "inputs"),
        outputs=rebuilt(TensorSpec, "outputs"),
        kernels=rebuilt(Kernel, "kernels"),
        checks=rebuilt(Check, "checks"),
    )


def _digest(file: BinaryIO, length: int) -> bytes:
    file.seek(0)
    digest = hashlib.sha256()
    while length > 0 and (block := file.read(min(length, 1 << 20))):
        digest.update(block)
        length -= len(block)
    return digest.digest()
