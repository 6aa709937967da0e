"""Writes several logs as one. The result depends on neither their order nor their repeats."""

from __future__ import annotations

import gzip
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import orjson

from fusetune.core.errors import FusetuneError
from fusetune.records.index import UNUSABLE, RecordIndex, last_verdict, rank, schedule_key
from fusetune.records.log import Entry, check_is_log, locked, log_files, read_logs, usable_entries
from fusetune.records.record import Record
from fusetune.system.files import check_writable, replacing

_PLACED = ("format", "workload", "device", "versions")
"""The reader finds a record by its first field, and parses its last three only once."""


def merge(paths: Sequence[Path], output: Path) -> int:
    """Write every distinct record, and return their number. Those in `output` already are kept."""
    return _rewrite(paths, output, lambda files: lambda record: True)


def keep_best(paths: Sequence[Path], output: Path) -> int:
    """Like `merge`, with only what decides a build: the winners, and the unusable schedules."""

    def selector(files: Sequence[Path]) -> Callable[[Record], bool]:
        index, winners = RecordIndex(read_logs(files)), set()
        for (workload, device), records in index.groups.items():
            for template, revision in {(each.template, each.revision) for each in records}:
                about = workload, device, {template: revision}
                keys = [
                    s.key for s in (*index.ranking(*about)[:1], *rank(index.outcomes(*about))[:1])
                ]
                own = [r for r in records if (r.template, r.revision) == (template, revision)]
                keys += [schedule_key(verdict)] if (verdict := last_verdict(own)) else []
                winners |= {(workload, device, revision, key) for key in keys}
        return lambda r: (
            r.outcome in UNUSABLE or (r.workload, r.device, r.revision, schedule_key(r)) in winners
        )

    return _rewrite(paths, output, selector)


def _rewrite(
    paths: Sequence[Path],
    output: Path,
    selector: Callable[[Sequence[Path]], Callable[[Record], bool]],
) -> int:
    check_writable(output)
    files, is_new = log_files([*paths, output]), not output.exists()
    if is_new and output in paths:
        raise FusetuneError(f"cannot read the record log {output}: it does not exist")
    try:
        # A new log is locked too, since a search or another merge may be about to start it.
        with locked(output):
            try:
                check_is_log(output)
                lines = _kept_lines(files, selector(files))
                _write(output, lines)
            except BaseException:
                if is_new and not output.stat().st_size:
                    output.resolve().unlink()
                raise
    except OSError as error:
        raise FusetuneError(f"cannot write {output}: {error.strerror}") from error
    return len(lines)


def _kept_lines(files: Sequence[Path], is_kept: Callable[[Record], bool]) -> list[bytes]:
    entries = (entry for file in files for entry in usable_entries(file))
    kept = (e for e in entries if not isinstance(e.content, Record) or is_kept(e.content))
    return sorted(set(map(_line, kept)))


def _line(entry: Entry) -> bytes:
    """Spell a record in one way, with all its fields, known or not."""
    rest = dict(entry.data)
    first, *last = ({key: rest.pop(key)} for key in _PLACED if key in rest)
    parts = (first, rest, *last)
    fields = (orjson.dumps(part, option=orjson.OPT_SORT_KEYS)[1:-1] for part in parts if part)
    return b"{" + b",".join(fields) + b"}\n"


def _write(path: Path, lines: Iterable[bytes]) -> None:
    with replacing(path.resolve()) as file:
        if path.suffix == ".gz":
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as zipped:
                zipped.writelines(lines)
        else:
            file.writelines(lines)
