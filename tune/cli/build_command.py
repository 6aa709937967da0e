"""`fusetune build`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusetune.cli import model_options
from fusetune.frontends.resolve import model_name
from fusetune.pipeline.options import BuildOptions
from fusetune.pipeline.progress import Reporter


def configure(parser: ArgumentParser, kind: type[BuildOptions] = BuildOptions) -> None:
    model_options.configure(parser, kind, writes_module=True)
    parser.set_defaults(execute=_execute)


def _default_output(model: str) -> str:
    name = model_name(model)
    # Python would import NAME.so in place of NAME.py.
    return f"{name}.module.so" if Path(f"{name}.py").exists() else f"{name}.so"


def _execute(options: Namespace) -> str:
    request = model_options.read(options, output=options.output or _default_output(options.model))
    from fusetune.cli import summary
    from fusetune.pipeline.stages import compile_model

    outcome = compile_model(request, Reporter(enabled=True))
    text = (
        json.dumps(summary.as_data(outcome, request), indent=2)
        if options.json
        else summary.as_text(outcome, request)
    )
    if outcome.search.was_interrupted:
        raise KeyboardInterrupt(text)
    return text
