"""Record logs: JSON Lines in which every line stands alone."""

from __future__ import annotations

import codecs
import fcntl
import gc
import gzip
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from fusetune.core.errors import FusetuneError
from fusetune.records.lines import GZIP, read_lines
from fusetune.records.record import ForeignRecordError, NewerRecordError, Record
from fusetune.system.cache import cache_folder

SHIPPED = Path(__file__).with_name("data")
_SKIPS_SHOWN = 5
_KEPT = (Record, NewerRecordError)
_RECORD_START = re.compile(rb'(?=\{\s*"format"\s*:)')
_CONFLICT = (b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")


@dataclass(slots=True)
class Entry:
    """A line's JSON, with its record or else the reason why it holds none that can be read."""

    path: Path
    number: int
    data: Any
    content: Record | ValueError

    def __str__(self) -> str:
        return f"{self.path}:{self.number}: {self.content}"


def default_log() -> Path:
    return cache_folder() / "records.jsonl"


def log_files(paths: Iterable[Path]) -> list[Path]:
    """Return each file once. A folder stands for the .jsonl and .jsonl.gz files under it."""
    files = (
        file
        for path in paths
        for file in (
            sorted([*path.rglob("*.jsonl"), *path.rglob("*.jsonl.gz")]) if path.is_dir() else [path]
        )
    )
    return list({file.resolve(): file for file in files}.values())


def read_entries(path: Path) -> Iterator[Entry]:
    try:
        for number, raw in enumerate(read_lines(path), start=1):
            if not (line := raw.strip()):
                continue
            try:
                data = _parsed(line)
            except ValueError:
                yield from _salvaged(path, number, line)
            else:
                yield _entry(path, number, data)
    except OSError as error:
        raise FusetuneError(f"cannot read the record log {path}: {error.strerror}") from error


def _parsed(line: bytes) -> Any:
    """Most of a line is its end, which it has in common with many others and is parsed once."""
    start, found, end = line.partition(b',"workload":')
    if found:
        with suppress(ValueError):
            return orjson.loads(start + b"}") | _parsed_end(end)
    return orjson.loads(line)


@lru_cache(maxsize=1 << 12)
def _parsed_end(end: bytes) -> Any:
    return orjson.loads(b'{"workload":' + end)


def _entry(path: Path, number: int, data: Any) -> Entry:
    try:
        return Entry(path, number, data, Record.from_json(data))
    except ValueError as error:
        return Entry(path, number, data, error.with_traceback(None))


def _salvaged(path: Path, number: int, line: bytes) -> Iterator[Entry]:
    """`cat` joins a last line that has no end with the next log's first."""
    for piece in filter(None, _RECORD_START.split(line.replace(codecs.BOM_UTF8, b"").strip(b"\0"))):
        try:
            yield _entry(path, number, orjson.loads(piece))
        except ValueError:
            reason = "a git conflict marker" if piece.startswith(_CONFLICT) else "not complete JSON"
            yield Entry(path, number, None, ValueError(f"it is {reason}"))


def usable_entries(path: Path) -> Iterator[Entry]:
    """Give the records, also those of a newer format, and name all other lines in one warning.

    Another tuner's log is an error.
    """
    skipped, count, has_records = list[Entry](), 0, False
    for entry in read_entries(path):
        if isinstance(entry.content, _KEPT):
            has_records = True
            yield entry
        if not isinstance(entry.content, Record):
            count += 1
            skipped += [entry] * (count <= _SKIPS_SHOWN)
    if not has_records and any(isinstance(each.content, ForeignRecordError) for each in skipped):
        raise FusetuneError(str(skipped[0]))
    if skipped:
        shown = "\n  ".join(map(str, skipped))
        warnings.warn(f"cannot use {count} line(s) of a record log:\n  {shown}", stacklevel=2)


def read_logs(paths: Iterable[Path]) -> list[Record]:
    # The collector would walk a large log's records again and again, and none is in a cycle.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        contents = (entry.content for file in log_files(paths) for entry in usable_entries(file))
        return [each for each in contents if isinstance(each, Record)]
    finally:
        if was_collecting:
            gc.enable()


@cache
def shipped_records() -> tuple[Record, ...]:
    return tuple(read_logs([SHIPPED]))


def check_appendable(path: Path) -> None:
    """Create the log if need be. Fail if it is unwritable, or a file that appending would spoil."""
    append_records(path, [])
    with path.open("rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise FusetuneError(
                f"{path} is in UTF-16; `fusetune records merge` rewrites it as UTF-8"
            )
    check_is_log(path)


def check_is_log(path: Path) -> None:
    first = None
    for entry in read_entries(path):
        if isinstance(entry.content, _KEPT):
            return
        first = first or entry
    start = next(filter(None, map(bytes.strip, read_lines(path))), b"")
    # A log may hold nothing but its first line, torn.
    if first and not b'{"format":'.startswith(start.removeprefix(codecs.BOM_UTF8)[:10]):
        raise FusetuneError(f"{path} exists and is not a record log ({first}); name another file")


@contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """Open a log for appending, once no other process is writing or replacing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                continue
            if is_current:
                yield file
                return


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Add lines to a log, which other processes may be appending to as well."""
    text = b"".join(
        orjson.dumps(each.to_json(), option=orjson.OPT_SERIALIZE_NUMPY) + b"\n" for each in records
    )
    try:
        with locked(path) as file:
            size = file.seek(0, os.SEEK_END)
            if text and (os.pread(file.fileno(), 3, 0) == GZIP if size else path.suffix == ".gz"):
                text = gzip.compress(text, mtime=0)
            elif text and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                text = b"\n" + text
            try:
                while text:
                    text = text[file.write(text) :]
            except OSError:
                file.truncate(size)
                raise
    except OSError as error:
        raise FusetuneError(
            f"cannot append to the record log {path}: {error.strerror}. What it holds is whole; "
            "name another with --log, and give this one with --records"
        ) from error
