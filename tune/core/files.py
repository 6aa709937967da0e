"""Writing files so that a failure leaves what was there before."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fusetune.core.errors import FusetuneError


def check_writable(path: Path) -> None:
    """Fail now, before any long work, if `replacing(path)` is bound to."""
    if path.is_dir():
        raise FusetuneError(f"cannot write {path}: it is a folder; name a file")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise FusetuneError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise FusetuneError(f"cannot write {path}: {folder} is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write under a temporary name, and rename it to `path` if all goes well."""
    check_writable(path)
    temporary = path.with_name(f".fusetune-{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            yield file
        temporary.replace(path)
    except OSError as error:
        raise FusetuneError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)
