"""`fusetune tune`, which is `build` with a search."""

from argparse import ArgumentParser

from fusetune.cli import build_command
from fusetune.pipeline.options import TuneOptions


def configure(parser: ArgumentParser) -> None:
    build_command.configure(parser, TuneOptions)
