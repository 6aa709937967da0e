"""`fusetune report`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusetune.cli.records_command import add_logs
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.records.index import RecordIndex
from fusetune.records.log import log_files, read_logs
from fusetune.records.overview import overviews
from fusetune.system.files import replacing


def configure(parser: ArgumentParser) -> None:
    add_logs(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE.html",
        type=Path,
        default=Path("report.html"),
        help="the page (default: report.html)",
    )
    parser.set_defaults(execute=_execute)


def _execute(options: Namespace) -> str:
    from fusetune.backends.registry import backend_for
    from fusetune.records.report import render

    if options.output.resolve() in map(Path.resolve, log_files(options.logs)):
        raise UsageError(f"writing the report to {options.output} would replace a log")
    if not (rows := overviews(index := RecordIndex(read_logs(options.logs)))):
        raise FusetuneError("the logs hold no records, so there is nothing to report")
    with replacing(options.output) as file:
        file.write(render(index, lambda device: backend_for(device).rates()).encode())
    facts = {"report": str(options.output), "workloads": len(rows)}
    return (
        json.dumps(facts) if options.json else f"{len(rows)} workloads; written to {options.output}"
    )
