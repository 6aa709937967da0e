"""Record logs: JSON Lines in which every line stands alone."""

from __future__ import annotations

import codecs
import fcntl
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from fusetune.core.errors import FusetuneError
from fusetune.records.record import Record

_SKIPS_SHOWN = 5


def default_log() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache) / "fusetune" / "records.jsonl"


def read_logs(paths: Iterable[Path]) -> Iterator[Record]:
    """Give the records of some logs, and of the .jsonl files under some folders."""
    for path in paths:
        for file in sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]:
            yield from read_log(file)


def read_log(path: Path) -> list[Record]:
    """Return a log's records. Lines that hold none are skipped, and named in one warning."""
    records, skipped = [], []
    try:
        with path.open("rb") as file:
            for number, raw in enumerate(file, start=1):
                if line := raw.removeprefix(codecs.BOM_UTF8).strip():
                    try:
                        records.append(_parse(line))
                    except ValueError as error:
                        skipped.append(f"{path}:{number}: {error}")
    except OSError as error:
        raise FusetuneError(f"cannot read the record log {path}: {error.strerror}") from error
    if skipped:
        shown = "\n  ".join(skipped[:_SKIPS_SHOWN])
        warnings.warn(f"skipped {len(skipped)} line(s) of a record log:\n  {shown}", stacklevel=2)
    return records


def _parse(line: bytes) -> Record:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError("it is not complete JSON") from error
    return Record.from_json(data)


def check_appendable(path: Path) -> None:
    """Create the log if need be. Fail if it is unwritable, or a file that appending would spoil."""
    append_records(path, [])
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    # The second is a git conflict marker.
    if start and not start.startswith((b'{"', b"<<<<<<<")):
        raise FusetuneError(f"{path} exists and is not a record log; name another file with --log")


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Add lines to a log, which other processes may be appending to as well."""
    text = "".join(json.dumps(each.to_json(), separators=(",", ":")) + "\n" for each in records)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            torn = text and size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if torn else b"") + text.encode())
    except OSError as error:
        raise FusetuneError(
            f"cannot append to the record log {path}: {error.strerror}; name another with --log"
        ) from error
