"""`fusetune build`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusetune.cli import model_options
from fusetune.frontends.resolve import model_name
from fusetune.pipeline.progress import Reporter
from fusetune.search.budget import Budget


def configure(parser: ArgumentParser) -> None:
    model_options.configure(parser)
    add = parser.add_argument
    add(
        "--seed",
        metavar="N",
        type=int,
        default=0,
        help="seed of the search and of the model's random inputs",
    )
    add(
        "--tolerance",
        metavar="E",
        type=float,
        help="the module's largest relative error (default: 1e-3, or 3e-2 in fp16)",
    )
    add(
        "-o", "--output", metavar="FILE.so", help="the module (default: the model's name, with .so)"
    )
    parser.set_defaults(execute=_execute, searches=False)


def _default_output(model: str) -> str:
    name = model_name(model)
    # Python would import NAME.so in place of NAME.py.
    return f"{name}.module.so" if Path(f"{name}.py").exists() else f"{name}.so"


def _execute(options: Namespace) -> str:
    budget = Budget.parse(options.budget, options.trials) if options.searches else None
    request = model_options.read(options, budget, options.output or _default_output(options.model))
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
