"""`fusetune tune` and `fusetune build`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusetune.frontends import builtin
from fusetune.frontends.resolve import model_name
from fusetune.progress import Reporter
from fusetune.request import make_request
from fusetune.search.budget import Budget


def tune(parser: ArgumentParser) -> None:
    build(parser)
    add = parser.add_argument
    add("--budget", metavar="TIME", help="wall-clock limit of the search, as 90s (default: 2m)")
    add(
        "--trials",
        metavar="N",
        type=int,
        help="limit on new trials; alone, it lifts the default time limit",
    )
    parser.set_defaults(searches=True)


def build(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"{', '.join(builtin.NAMES)}, FILE.onnx, FILE.pt2, FILE.py:NAME or MODULE:NAME",
    )
    add(
        "--input",
        metavar="NAME=SHAPE[:DTYPE]",
        action="append",
        default=[],
        help="an input's shape, as x=1,3,224,224; repeatable",
    )
    add("--inputs", metavar="IN.npz", help="example inputs, for the shapes and for verification")
    add("--target", help="cpu (default), cpu:ISA, or a TVM tag or target JSON")
    add("--threads", metavar="N", type=int, help="CPU threads (default: every physical core)")
    add("--log", metavar="LOG", help="the record log (default: one in the user's cache folder)")
    add(
        "--records",
        metavar="LOG",
        action="append",
        default=[],
        help="another log, or a folder of them, never written to; repeatable",
    )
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
        help="the module's largest relative error (default: 1e-3)",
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
    request = make_request(
        options.model,
        options.inputs,
        Budget.parse(options.budget, options.trials) if options.searches else None,
        input=options.input,
        target=options.target,
        threads=options.threads,
        log=options.log,
        records=options.records,
        output=options.output or _default_output(options.model),
        seed=options.seed,
        tolerance=options.tolerance,
    )
    from fusetune.cli import summary
    from fusetune.pipeline import compile_model

    outcome = compile_model(request, Reporter(enabled=True))
    if options.json:
        return json.dumps(summary.as_data(outcome, request), indent=2)
    return summary.as_text(outcome, request)
