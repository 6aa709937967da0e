"""The options of `tune` and `build`, checked. The command line and the API both come here."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusetune.core.address import Address
from fusetune.core.arrays import read_npz
from fusetune.core.driver import gpu_index
from fusetune.core.errors import UsageError
from fusetune.core.host import check_threads
from fusetune.core.quantization import SCHEMES, Quantization
from fusetune.frontends.inputs import DimOption, Given, collect_hints, parse_dims, parse_input
from fusetune.frontends.python_source import load_attribute
from fusetune.fusion.ir.pattern import Pattern
from fusetune.fusion.options import FUSIONS, FusionOptions
from fusetune.measure.compare import MODEL_TOLERANCES
from fusetune.search.budget import Budget

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """With no `budget`, nothing is searched."""

    model: Any
    given: Given
    budget: Budget | None
    target: str | None
    threads: int | None
    fusion: FusionOptions
    log: Path | None
    records: tuple[Path, ...]
    output: Path | None
    seed: int
    tolerance: float | None
    shipped: bool
    rpc: Address | None

    @property
    def gpu(self) -> int:
        """Which of this machine's GPUs runs what is built. With `rpc`, the target is another's."""
        return 0 if self.rpc else gpu_index(self.target) or 0


def make_request(
    model: Any,
    example_inputs: Any,
    budget: Budget | None,
    *,
    input: str | Iterable[str],
    dim: DimOption,
    weights: PathLike | None,
    random_weights: bool,
    target: str | None,
    threads: int | None,
    precision: str,
    quantize: str | None,
    quantize_bias: bool,
    no_fuse: str | Iterable[str],
    patterns: Pattern | str | Iterable[Pattern | str],
    dump_ir: PathLike | None,
    log: PathLike | None,
    records: PathLike | Iterable[PathLike],
    output: PathLike | None,
    seed: int,
    tolerance: float | None,
    shipped_records: bool,
    rpc: str | None,
) -> Request:
    if type(seed) is not int or seed < 0:
        raise UsageError(f"the seed must be a whole number of at least 0, not {seed!r}")
    if precision not in tuple(MODEL_TOLERANCES):
        raise UsageError(f"the precision must be fp32 or fp16, not {precision!r}")
    if quantize not in (None, *SCHEMES) or (quantize_bias and not quantize):
        raise UsageError(f"--quantize takes {' or '.join(SCHEMES)}, and --quantize-bias needs it")
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 < tolerance < math.inf
    ):
        raise UsageError(f"the tolerance must be a number above 0, not {tolerance!r}")
    sources = [model, example_inputs, weights, log]
    if isinstance(example_inputs, str | os.PathLike):
        example_inputs = read_npz(_path(example_inputs))
    logs = [records] if isinstance(records, str | os.PathLike) else list(records)
    paths = [_path(each) for each in (*sources, *logs) if isinstance(each, str | os.PathLike)]
    if output is not None and _path(output).resolve() in map(Path.resolve, paths):
        raise UsageError(f"writing the module to {output} would replace a file that is read")
    dims = parse_dims(dim)
    shapes = (parse_input(text, dims) for text in ([input] if isinstance(input, str) else input))
    hints = (*collect_hints(example_inputs), *shapes)
    return Request(
        model=model,
        given=Given(hints, dims, None if weights is None else _path(weights), random_weights, seed),
        budget=budget,
        target=target,
        threads=None if threads is None else check_threads(threads),
        fusion=FusionOptions(
            _disabled(no_fuse),
            _patterns(patterns),
            precision,
            None if dump_ir is None else _path(dump_ir),
            Quantization(quantize == "int8", quantize_bias) if quantize else None,
        ),
        log=None if log is None else _path(log),
        records=tuple(map(_path, logs)),
        output=None if output is None else _path(output),
        seed=seed,
        tolerance=tolerance,
        shipped=shipped_records,
        rpc=None if rpc is None else Address.parse(rpc),
    )


KEYWORDS = inspect.getfullargspec(make_request).kwonlyargs


def _disabled(no_fuse: str | Iterable[str]) -> frozenset[str]:
    texts = [no_fuse] if isinstance(no_fuse, str) else no_fuse
    names = {name.strip() for text in texts for name in str(text).split(",")}
    if unknown := sorted(names - {"all", *FUSIONS}):
        raise UsageError(f"there is no fusion {unknown[0]!r}; use all, {', '.join(FUSIONS)}")
    return frozenset(FUSIONS if "all" in names else names)


def _patterns(given: Pattern | str | Iterable[Pattern | str]) -> tuple[Pattern, ...]:
    patterns = []
    for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        found: object = each
        if isinstance(each, str) and ":" in each:
            found = load_attribute(*each.rsplit(":", 1))
        if not isinstance(found, Pattern):
            raise UsageError(f"{each!r} is neither a fusetune.Pattern, nor FILE.py:NAME of one")
        patterns.append(found)
    return tuple(patterns)


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()
