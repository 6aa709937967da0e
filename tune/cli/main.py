"""Parses the command line, and turns every failure into one message and an exit status."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Container, Sequence
from contextlib import redirect_stdout

from fusetune.core.errors import FusetuneError, UsageError, summarize
from fusetune.system.versions import versions

COMMANDS = {
    "tune": "search schedules, record them, and write a verified module",
    "build": "write a verified module from records, with no search",
    "explain": "show what is fused, what is not, and why",
    "run": "run and time a module",
    "generate": "write text with a module that was built with --context",
    "records": "read, combine, compact or validate record logs",
    "report": "plot tuning curves and kernel times as one page",
    "bundle": "gather what a C or C++ program needs to run a module",
    "serve": "offer this machine's device to an RPC tracker",
    "doctor": "check the installation, and say how to mend it",
}


def make_parser(wanted: Container[str] = COMMANDS) -> argparse.ArgumentParser:
    """Only the `wanted` commands are imported, so that `run` needs only NumPy and TVM."""
    parser = argparse.ArgumentParser(
        prog="fusetune", description="A tensor-program autotuner on Apache TVM.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fusetune {versions()['fusetune']}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in wanted:
            importlib.import_module(f"fusetune.cli.{name}_command").configure(command)
        command.add_argument("--json", action="store_true", help="print the summary as JSON")
        command.add_argument("--debug", action="store_true", help="add the traceback to an error")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    options = argparse.Namespace(debug=False, stdout=sys.stdout)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        make_parser(arguments[:1]).parse_args(arguments, options)
        # Whatever the model's own code prints must not get into the summary.
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            summary = options.execute(options)
    except KeyboardInterrupt as interruption:
        # An interrupted search still has a module to tell of.
        for text in interruption.args:
            _write(text)
        print("\ninterrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if options.debug:
            traceback.print_exc()
        if isinstance(error, FusetuneError):
            print(f"error: {error}", file=sys.stderr)
        elif isinstance(error, ModuleNotFoundError):
            remedy = "install fusetune with its dependencies"
            print(f"error: this needs the package {error.name}; {remedy}", file=sys.stderr)
        else:
            print(f"error: unexpected {summarize(error)}; --debug shows where", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return _write(summary)


def _write(summary: str) -> int:
    """Return the exit status. A reader that has had enough, as `head` does, is no failure."""
    try:
        print(summary, flush=True)
    except OSError as error:
        # Python would try the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"error: cannot write the summary: {error.strerror}", file=sys.stderr)
            return 1
    return 0
