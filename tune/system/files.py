"""Writing files so that a failure leaves what was there before."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusetune.core.errors import FusetuneError
from fusetune.system.scratch import scratch_file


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
    """Write under a temporary name, and rename it to `path` if all goes well.

    A file that is replaced passes on its permissions, and as far as is allowed its owner and group.
    """
    check_writable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_file(path.parent) as temporary:
            with temporary.open("wb") as file:
                _inherit_access(temporary, path)
                yield file
            temporary.replace(path)
    except OSError as error:
        raise FusetuneError(f"cannot write {path}: {error.strerror}") from error


def _inherit_access(new: Path, old: Path) -> None:
    if not old.is_file():
        return
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    # This takes access lists along. Some file systems have no permissions to set.
    with suppress(OSError):
        shutil.copystat(old, new)
        new.touch()
