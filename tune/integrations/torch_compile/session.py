"""What the graphs of one `torch.compile` share: its options, its files and its warnings."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock

from fusetune import api
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.core.precision import FULL, TF32
from fusetune.core.quantization import NothingToQuantizeError
from fusetune.core.size import Range
from fusetune.frontends.torch.graphs import AtenGraph, RangedAtenGraph
from fusetune.frontends.torch.translate import RefusedNodes
from fusetune.pipeline.options import BuildOptions, TuneOptions
from fusetune.pipeline.request import Request, make_request
from fusetune.pipeline.setting import prepare
from fusetune.runtime.module import Module
from fusetune.search.budget import DEFAULT_SECONDS, Budget
from fusetune.system import driver

BUILDING = compile_lock
"""Tracing changes torch's global state, so it takes turns with Dynamo's own."""

_SEARCHING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_MODES = ("default", "lite", "reduce-overhead", *_SEARCHING_MODES)
_TRIALS_FOR_AN_OPERATOR = 8
_ABOUT_THE_SEARCH = {"budget", "trials", "rpc"}
_ABOUT_THE_MODEL = {"model", "example_inputs", "input", "dim", "weights", "random_weights"}
_OPTIONS = {each.name for each in fields(TuneOptions)} - _ABOUT_THE_MODEL | {"freeze"}


class SettingError(FusetuneError):
    """No module can be built with these options on this machine, whatever the graph."""


@dataclass(frozen=True)
class Order:
    """A module to build. `place` is the same for a part's other shapes and weights.

    It gets that `share` of its graph's budget, unless its kernels have been searched already.
    """

    source: AtenGraph | RangedAtenGraph
    examples: tuple[torch.Tensor, ...]
    place: object
    gpu: torch.device | None
    operators: int
    share: float
    is_searched: bool
    convolves: bool
    ranges: Sequence[Range] = ()


class Session:
    def __init__(self, mode: str | None, options: Mapping[str, Any]) -> None:
        if mode not in (None, *_MODES):
            raise UsageError(f"there is no mode {mode!r}; use {', '.join(_MODES)}")
        if unknown := sorted(options.keys() - _OPTIONS):
            known = ", ".join(sorted(_OPTIONS))
            raise UsageError(f"there is no option {unknown[0]!r}; use {known}")
        if options.get("calibration") is not None:
            raise UsageError(
                "torch.compile cuts a model into graphs with inputs of their own, so it takes no "
                "calibration; leave that out for scales that are chosen at run time, or use "
                "fusetune.tune"
            )
        self._options = dict(options)
        self.freeze = self._options.pop("freeze", False)
        if not isinstance(self.freeze, bool):
            raise UsageError(f"the option 'freeze' is True or False, not {self.freeze!r}")
        self._is_autotuned = mode in _SEARCHING_MODES
        _request(self._options)
        self._places: dict[object, int] = {}
        self._noted: set[str] = set()
        self._unsaid: list[str] = []
        self._noting = threading.Lock()

    def note(self, subject: str, reason: str) -> None:
        """Have the next `warn` tell that `subject` runs in torch, unless one has."""
        with self._noting:
            if subject not in self._noted:
                self._noted.add(subject)
                self._unsaid.append(f"{subject}: {' '.join(reason.split())}")

    def warn(self) -> None:
        if not self._unsaid:
            return
        with self._noting:
            lines, self._unsaid = self._unsaid, []
        if lines:
            warnings.warn("\n  ".join(["fusetune runs these in torch:", *lines]), stacklevel=2)

    def build(self, order: Order) -> Module:
        options = self._options_for(order)
        make: Any = api.tune if options.keys() & _ABOUT_THE_SEARCH else api.build
        try:
            try:
                module: Module = make(order.source, order.examples, **options)
            except NothingToQuantizeError:
                options |= {"quantize": None, "quantize_bias": False}
                module = make(order.source, order.examples, **options)
        except RefusedNodes:
            raise
        except FusetuneError:
            try:
                prepare(_request(options))
            except FusetuneError as error:
                raise SettingError(str(error)) from error
            raise
        self._places.setdefault(order.place, len(self._places))
        return module

    def _options_for(self, order: Order) -> dict[str, Any]:
        options = dict(self._options)
        if order.ranges:
            options["dim"] = {r.name: f"{r.low}..{r.high}:{r.step}" for r in order.ranges}
        if order.gpu and "rpc" not in options:
            options.setdefault("target", str(order.gpu))
        if order.gpu and options.get("target") == str(order.gpu):
            capability = driver.local_gpu(order.gpu.index).capability
            options.setdefault("precision", torchs_precision(capability, order.convolves))
        if options.keys() & _ABOUT_THE_SEARCH:
            budget = Budget.parse(options.pop("budget", None), options.pop("trials", None))
            if budget.seconds < math.inf:
                options["budget"] = f"{budget.seconds * order.share:.3f}"
            if budget.trials < math.inf:
                options["trials"] = math.ceil(round(budget.trials * order.share, 6))
        elif self._is_autotuned:
            options["budget"] = f"{DEFAULT_SECONDS * order.share:.3f}"
            options["trials"] = _TRIALS_FOR_AN_OPERATOR * order.operators
        if order.is_searched and options.keys() & _ABOUT_THE_SEARCH:
            options["trials"] = 0
        if number := self._places.get(order.place, len(self._places)):
            for name in ("output", "dump_ir"):
                if options.get(name) is not None:
                    path = Path(options[name])
                    options[name] = path.with_stem(f"{path.stem}-{number + 1}")
        return options


def torchs_precision(capability: int, convolves: bool) -> str:
    """Return what torch's own settings allow on a GPU. By default, that is TF32 in convolutions."""
    backends: Any = torch.backends
    settings = {"conv": backends.cudnn.conv, "matmul": backends.cuda.matmul}
    allowed = [name for name, each in settings.items() if each.fp32_precision == "tf32"]
    if capability < TF32.oldest_capability or allowed in ([], ["conv"] * (not convolves)):
        return FULL.name
    return TF32.name if len(allowed) > 1 else f"{TF32.name}-{allowed[0]}"


def _request(options: Mapping[str, Any]) -> Request:
    """Check the options as `tune` would."""
    kind = TuneOptions if options.keys() & _ABOUT_THE_SEARCH else BuildOptions
    return make_request(kind(None, **options))
