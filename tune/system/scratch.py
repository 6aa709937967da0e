"""Temporary files and folders that do not stay for good when a process is killed outright.

The owner holds a lock on each, which the kernel drops when the process ends. Whoever makes the next
one in that place removes those that have no owner.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

_PREFIX = ".fusetune-"
_ANY_NAME = _PREFIX + "[0-9a-f]" * 32


def scratch_folder() -> AbstractContextManager[Path]:
    return _temporary(Path(tempfile.gettempdir()), partial(Path.mkdir, mode=0o700))


def scratch_file(folder: Path) -> AbstractContextManager[Path]:
    """Give an empty file in `folder`. To keep it, rename it."""
    return _temporary(folder, partial(Path.touch, exist_ok=False))


def remove_abandoned(folder: Path | None = None) -> None:
    """`folder` is by default the one for temporary files."""
    for path in (folder or Path(tempfile.gettempdir())).glob(_ANY_NAME):
        with suppress(OSError), _opened(path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path)


@contextmanager
def _temporary(folder: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    remove_abandoned(folder)
    with ExitStack() as stack:
        # Until it is locked, another process can take a new one for abandoned.
        while True:
            create(path := folder / f"{_PREFIX}{uuid.uuid4().hex}")
            # A file system that has no locks lets nobody else remove it either.
            with suppress(OSError):
                fcntl.flock(stack.enter_context(_opened(path)), fcntl.LOCK_SH)
            if path.exists():
                break
        stack.callback(_remove, path)
        yield path


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
