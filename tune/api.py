"""`tune` and `build` for Python programs."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from fusetune.frontends.inputs import DimOption
from fusetune.fusion.ir.pattern import Pattern
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import KEYWORDS, PathLike, make_request
from fusetune.pipeline.stages import compile_model
from fusetune.runtime.module import Module
from fusetune.search.budget import Budget


def tune(
    model: Any,
    example_inputs: Any = None,
    *,
    budget: str | float | None = None,
    trials: int | None = None,
    rpc: str | None = None,
    input: str | Iterable[str] = (),
    dim: DimOption = (),
    weights: PathLike | None = None,
    random_weights: bool = False,
    target: str | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    quantize: str | None = None,
    quantize_bias: bool = False,
    no_fuse: str | Iterable[str] = (),
    patterns: Pattern | str | Iterable[Pattern | str] = (),
    dump_ir: PathLike | None = None,
    log: PathLike | None = None,
    records: PathLike | Iterable[PathLike] = (),
    shipped_records: bool = True,
    output: PathLike | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    progress: bool = False,
) -> Module:
    """Search schedules for `model`, append the records to `log`, and return a verified module.

    `model` is a MODEL string or path, a `torch.nn.Module`, an `ExportedProgram`, an
    `onnx.ModelProto`, an `IRModule` or a `PrimFunc`. `example_inputs` is an array, a tuple, a dict
    or the path of an .npz file. The keywords are the options of `fusetune tune`. Raises
    FusetuneError for any expected failure.
    """
    return _compile(locals(), Budget.parse(budget, trials))


def build(
    model: Any,
    example_inputs: Any = None,
    *,
    input: str | Iterable[str] = (),
    dim: DimOption = (),
    weights: PathLike | None = None,
    random_weights: bool = False,
    target: str | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    quantize: str | None = None,
    quantize_bias: bool = False,
    no_fuse: str | Iterable[str] = (),
    patterns: Pattern | str | Iterable[Pattern | str] = (),
    dump_ir: PathLike | None = None,
    log: PathLike | None = None,
    records: PathLike | Iterable[PathLike] = (),
    shipped_records: bool = True,
    output: PathLike | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    progress: bool = False,
) -> Module:
    """Like `tune`, with no search: use records where there are some, else the predicted best."""
    return _compile(locals() | {"rpc": None}, None)


def _compile(arguments: Mapping[str, Any], budget: Budget | None) -> Module:
    keywords = {name: arguments[name] for name in KEYWORDS}
    request = make_request(arguments["model"], arguments["example_inputs"], budget, **keywords)
    reporter = Reporter(arguments["progress"])
    outcome = compile_model(request, reporter)
    for note in outcome.notes:
        reporter.stage(f"note: {note}")
    for caution in outcome.cautions:
        warnings.warn(caution, stacklevel=3)
    if outcome.search.was_interrupted:
        raise KeyboardInterrupt
    return outcome.module
