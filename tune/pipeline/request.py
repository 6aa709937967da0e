"""The options of `tune` and `build`, checked. The command line and the API both come here."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusetune.core.arrays import Array
from fusetune.core.errors import UsageError
from fusetune.core.precision import BRAIN_FLOAT, FULL, PRECISIONS, Precision
from fusetune.core.quantization import SCHEMES, Quantization
from fusetune.formats.npz import read_npz
from fusetune.frontends.inputs import (
    LONGEST_RANGE,
    Given,
    collect_hints,
    example_hint,
    parse_dims,
    parse_input,
)
from fusetune.frontends.python_source import load_attribute
from fusetune.fusion.ir.pattern import Pattern
from fusetune.fusion.options import FUSIONS, FusionOptions
from fusetune.mixing.convert import Conversion
from fusetune.pipeline.options import BuildOptions, PathLike, TuneOptions
from fusetune.search.budget import Budget
from fusetune.system.address import Address
from fusetune.system.driver import gpu_index
from fusetune.system.host import check_threads

_LARGEST_BATCH = 1024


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
    verify_timeout: float | None
    shipped: bool
    rpc: Address | None
    conversion: Conversion | None = None
    """What `--precision int8` or `auto` does to the model first."""

    @property
    def precision(self) -> Precision:
        """As the user asked for it."""
        return self.conversion.precision if self.conversion else self.fusion.precision

    @property
    def device_index(self) -> int:
        """Which of this machine's GPUs runs what is built. With `rpc`, the target is another's."""
        return 0 if self.rpc else gpu_index(self.target) or 0


def make_request(options: BuildOptions) -> Request:
    search = options if isinstance(options, TuneOptions) else None
    budget = Budget.parse(search.budget, search.trials) if search else None
    _check_values(options)
    records = options.records
    logs = [records] if isinstance(records, str | os.PathLike) else list(records)
    sources = options.model, options.example_inputs, options.weights, options.log, *logs
    sources += (options.calibration,)
    read = (_path(each).resolve() for each in sources if isinstance(each, str | os.PathLike))
    if (output := _optional_path(options.output)) and output.resolve() in read:
        raise UsageError(
            f"writing the module to {options.output} would replace a file that is read"
        )
    fusion, conversion, tolerance = _fusion(options), None, options.tolerance
    if (precision := fusion.precision).is_mixed:
        allowed, tolerance = tolerance or precision.model_tolerance, None
        fusion = replace(fusion, precision=FULL)
        conversion = Conversion(precision, fusion, _calibration(options), options.seed, allowed)
    elif options.calibration is not None:
        raise UsageError("--calibration is for --precision int8 or auto; add one, or leave it out")
    return Request(
        model=options.model,
        given=_given(options),
        budget=budget,
        target=options.target,
        threads=None if options.threads is None else check_threads(options.threads),
        fusion=fusion,
        log=_optional_path(options.log),
        records=tuple(map(_path, logs)),
        output=output,
        seed=options.seed,
        tolerance=tolerance,
        verify_timeout=options.verify_timeout,
        shipped=options.shipped_records,
        rpc=None if search is None or search.rpc is None else Address.parse(search.rpc),
        conversion=conversion,
    )


def _check_values(options: BuildOptions) -> None:
    if type(seed := options.seed) is not int or seed < 0:
        raise UsageError(f"the seed must be a whole number of at least 0, not {seed!r}")
    if options.precision not in tuple(PRECISIONS):
        names = ", ".join(PRECISIONS)
        raise UsageError(f"the precision must be one of {names}, not {options.precision!r}")
    if options.quantize not in (None, *SCHEMES) or (options.quantize_bias and not options.quantize):
        raise UsageError(f"--quantize takes {' or '.join(SCHEMES)}, and --quantize-bias needs it")
    precision = PRECISIONS[options.precision]
    fitting = (None, "int8", "int8-per-tensor") if precision.is_integer else (None,)
    if precision.is_mixed and options.quantize not in fitting:
        raise UsageError(
            f"--precision {precision.name} has its own weights; leave out --quantize "
            f"{options.quantize}"
        )
    if options.quantize_bias and (options.quantize in ("bf16", "int4") or options.context):
        raise UsageError("--quantize-bias is only for int8, and not for a decoder; leave it out")
    context = options.context
    if context is not None and not (type(context) is int and 2 <= context <= LONGEST_RANGE):
        raise UsageError(f"the context must be from 2 to {LONGEST_RANGE} tokens, not {context!r}")
    if not (type(batch := options.batch) is int and 1 <= batch <= _LARGEST_BATCH):
        raise UsageError(f"--batch must be from 1 to {_LARGEST_BATCH}, not {batch!r}")
    if batch > 1 and context is None:
        raise UsageError(
            f"--batch is for a decoder, and needs --context; or give --dim batch={batch}"
        )
    if not (type(options.max_trips) is int and 1 <= options.max_trips < 2**31):
        raise UsageError(f"--max-trips must be from 1 to {2**31 - 1}, not {options.max_trips!r}")
    limits = {"the tolerance": options.tolerance, "--verify-timeout": options.verify_timeout}
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
            raise UsageError(f"{name} must be a number above 0, not {limit!r}")


def _given(options: BuildOptions) -> Given:
    examples, dims, texts = options.example_inputs, parse_dims(options.dim), options.input
    if isinstance(examples, str | os.PathLike):
        examples = read_npz(_path(examples))
    shapes = (parse_input(text, dims) for text in ([texts] if isinstance(texts, str) else texts))
    hints, weights = (*collect_hints(examples), *shapes), _optional_path(options.weights)
    limits = options.context, options.max_trips, options.batch
    return Given(hints, dims, weights, options.random_weights, options.seed, *limits)


def _calibration(options: BuildOptions) -> Mapping[str, Array] | None:
    """A model of one input may get the bare array."""
    if (given := options.calibration) is None:
        return None
    if isinstance(given, str | os.PathLike):
        return read_npz(_path(given))
    named = given if isinstance(given, Mapping) else {"": given}
    arrays = {name: example_hint(name, each).example for name, each in named.items()}
    if any(each is None for each in arrays.values()):
        raise UsageError("the calibration data must be an .npz file, or a dict of arrays by input")
    return {name: each for name, each in arrays.items() if each is not None}


def _fusion(options: BuildOptions) -> FusionOptions:
    """A decoder's weights have one form for all its sizes, which bf16 must choose."""
    is_implied = options.context and PRECISIONS[options.precision] == BRAIN_FLOAT
    scheme = options.quantize or (BRAIN_FLOAT.name if is_implied else None)
    return FusionOptions(
        _disabled(options.no_fuse),
        _patterns(options.patterns),
        PRECISIONS[options.precision],
        _optional_path(options.dump_ir),
        Quantization.named(scheme, options.quantize_bias) if scheme else None,
    )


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


def _optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else _path(path)
