"""Named arrays in a file, as `--inputs` and `--outputs` hold them."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fusetune.core.arrays import Array, from_saved
from fusetune.core.errors import FusetuneError
from fusetune.system.files import replacing


def read_npz(path: str | Path) -> dict[str, Array]:
    try:
        with Path(path).open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is another kind of file")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
    except OSError as error:
        raise FusetuneError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, zipfile.BadZipFile) as error:
        raise FusetuneError(
            f"cannot read {path} as .npz ({error}); write it with numpy.savez(path, NAME=array)"
        ) from error
    if not arrays:
        raise FusetuneError(f"{path} holds no arrays; write it with numpy.savez(path, NAME=array)")
    if strays := [name for name, each in arrays.items() if not isinstance(each, np.ndarray)]:
        raise FusetuneError(f"{path} is an archive, but its member {strays[0]!r} is not an array")
    return {name: from_saved(each) for name, each in arrays.items()}


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Unlike numpy.savez, accept any name, such as `file`."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
