"""`tune` and `build` for Python programs. `pipeline/options.py` declares their parameters."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, get_type_hints

from fusetune.pipeline.options import BuildOptions, TuneOptions
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import make_request
from fusetune.pipeline.stages import compile_model
from fusetune.runtime.module import Module

P = ParamSpec("P")
Options = TypeVar("Options", bound=BuildOptions)


def _taking(
    kind: Callable[P, Options],
) -> Callable[[Callable[[Options], Module]], Callable[P, Module]]:
    """Give a function of some options their fields as its parameters, for `help` and for mypy."""
    hints: dict[str, Any] = get_type_hints(kind)
    parameters = (
        p.replace(annotation=hints[n]) for n, p in inspect.signature(kind).parameters.items()
    )
    signature = inspect.Signature(list(parameters), return_annotation=Module)

    def decorate(function: Callable[[Options], Module]) -> Callable[P, Module]:
        @wraps(function)
        def spread(*args: P.args, **kwargs: P.kwargs) -> Module:
            return function(kind(*args, **kwargs))

        vars(spread)["__signature__"] = signature
        return spread

    return decorate


@_taking(TuneOptions)
def tune(options: TuneOptions) -> Module:
    """Search schedules for `model`, append the records to `log`, and return a verified module.

    `model` is a MODEL string or path, a `torch.nn.Module`, an `ExportedProgram`, an
    `onnx.ModelProto`, an `IRModule` or a `PrimFunc`. `example_inputs` is an array, a tuple, a dict
    or the path of an .npz file. The keywords are the options of `fusetune tune`. Raises
    FusetuneError for any expected failure.
    """
    return _compile(options)


@_taking(BuildOptions)
def build(options: BuildOptions) -> Module:
    """Like `tune`, with no search: use records where there are some, else the predicted best."""
    return _compile(options)


def _compile(options: BuildOptions) -> Module:
    reporter = Reporter(options.progress)
    outcome = compile_model(make_request(options), reporter)
    for note in outcome.notes:
        reporter.stage(f"note: {note}")
    for caution in outcome.cautions:
        warnings.warn(caution, stacklevel=4)
    if outcome.search.was_interrupted:
        raise KeyboardInterrupt
    return outcome.module
