"""Reads the files that a Relay program's weights come in. Nothing in them is executed."""

from __future__ import annotations

import base64
import io
import json
import struct
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError, summarize
from fusetune.formats.npz import read_npz
from fusetune.frontends.file_kinds import kind_of

_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_KINDS = {0: "int", 1: "uint", 2: "float"}
_BOOL = 6
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def read_weights(path: Path) -> dict[str, Array]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return read_npz(path)
    kind = kind_of(path)
    if suffix not in (".params", ".safetensors"):
        raise FusetuneError(
            f"--weights takes a .params, .npz or .safetensors file, and {path} is "
            f"{kind.partition(';')[0] if kind else 'none of them'}"
        )
    try:
        if suffix == ".safetensors":
            return dict(safetensors.numpy.load_file(path))
        return _parameters(io.BytesIO(path.read_bytes()))
    except Exception as error:
        raise FusetuneError(f"cannot read {path} as {suffix}: {summarize(error)}") from error


def _read(file: BinaryIO, count: int) -> bytes:
    if count < 0 or len(data := file.read(count)) < count:
        raise ValueError("it is cut short")
    return data


def _unpack(file: BinaryIO, form: str) -> tuple[int, ...]:
    return struct.unpack(f"<{form}", _read(file, struct.calcsize(f"<{form}")))


def _parameters(file: BinaryIO) -> dict[str, Array]:
    """Read what `save_param_dict` wrote. TVM's own reader allocates whatever a header claims."""
    magic, _, count = _unpack(file, "QQQ")
    if magic != _LIST_MAGIC:
        raise ValueError("it is another kind of file")
    names = [_read(file, *_unpack(file, "q")).decode() for _ in range(count)]
    _unpack(file, "Q")
    return {name: _tensor(file) for name in names}


def _tensor(file: BinaryIO) -> Array:
    magic, _, _, _, rank, code, bits, lanes = _unpack(file, "QQiiBxxxBBH")
    if magic != _TENSOR_MAGIC or lanes != 1 or code not in (*_KINDS, _BOOL):
        raise ValueError("it holds something that is not a tensor of plain numbers")
    dtype = np.dtype("bool" if code == _BOOL or bits == 1 else f"{_KINDS[code]}{bits}")
    *shape, size = _unpack(file, f"{rank + 1}q")
    if size != prod(shape) * dtype.itemsize:
        raise ValueError("a tensor's size does not fit its shape")
    return np.frombuffer(_read(file, size), dtype).reshape(shape)


def read_metadata(text: str, name: str) -> dict[str, Array]:
    """Return the constants of a metadata section, as `meta_0`, `meta_1` and so on."""
    try:
        section = json.loads(text)
        nodes = section["nodes"]
        root = nodes[section["root"]]
        table = dict(zip(root.get("keys", ()), root.get("data", ()), strict=True))
        numbers: Any = nodes[table["relay.Constant"]]["data"] if "relay.Constant" in table else ()
        encoded = (section["b64ndarrays"][int(nodes[n]["attrs"]["data"])] for n in numbers)
        return {
            f"meta_{i}": _tensor(io.BytesIO(base64.b64decode(e))) for i, e in enumerate(encoded)
        }
    except _MALFORMED as error:
        raise FusetuneError(
            f"the metadata section of {name} is cut short or damaged ({summarize(error)}); print "
            "the module again with show_meta_data=True, or remove the section and give --weights"
        ) from error


def read_shapes(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Read {"dtype": ..., "shapes": [...]}, which describes `meta_0`, `meta_1` and so on."""
    try:
        data = json.loads(path.read_bytes())
        shapes = (tuple(map(int, each)) for each in data["shapes"])
        return {f"meta_{i}": (shape, str(data["dtype"])) for i, shape in enumerate(shapes)}
    except (OSError, *_MALFORMED) as error:
        raise FusetuneError(f"cannot read the shapes in {path}: {summarize(error)}") from error
