"""Compiled code, kept in the user's cache folder under a digest of all that it was made from."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fusetune.core.errors import FusetuneError
from fusetune.system.files import replacing
from fusetune.system.versions import versions

_MOST_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusetune"


def cached_code(make: Callable[[], bytes], *sources: object) -> bytes:
    """Return what `make` gives for these `sources`. A broken cache only costs time."""
    key = hashlib.sha256(repr((versions(), sources)).encode()).hexdigest()
    path = cache_folder() / "kernels" / key
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest():
            with suppress(OSError):
                path.touch()
            return code
    code = make()
    with suppress(FusetuneError, OSError), replacing(path) as file:
        file.write(hashlib.sha256(code).digest() + code)
    return code


def trim_cached_code() -> None:
    """Remove what was used longest ago, down to the limit."""
    with suppress(OSError):
        files, total = [(each.stat(), each) for each in (cache_folder() / "kernels").iterdir()], 0
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime):
            if (total := total + status.st_size) > _MOST_BYTES:
                path.unlink()
