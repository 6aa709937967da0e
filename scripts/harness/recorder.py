"""Writes down what fusetune makes of some models, in files that `diff` can compare.

Each model and setting gets a file with its kernels in order, and a digest of its module. Each
distinct kernel gets one with its record key, a digest of each template's space and estimates, and
the code and packed weights of two schedules: the best estimated, and a seeded random one.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import fusetune
from fusetune.backends.cuda.nvrtc import compile_cuda
from fusetune.backends.registry import backend_for
from fusetune.formats.manifest import remove_manifest
from fusetune.pipeline.selection import Selection
from fusetune.schedules.template import Schedule
from fusetune.search.task import Task
from fusetune.system.driver import NoGpuError
from fusetune.system.scratch import scratch_folder
from models import every_template

_CPU = {"target": "cpu:avx2", "threads": 2}
_FLOAT_SETTINGS: dict[str, Mapping[str, Any]] = {
    "cpu": _CPU,
    "sm_75": {"target": "cuda:sm_75"},
    "sm_90-fp16": {"target": "cuda:sm_90", "precision": "fp16"},
}
_INT8_SETTINGS: dict[str, Mapping[str, Any]] = {
    "cpu-int8": _CPU | {"quantize": "int8", "quantize_bias": True},
    "sm_90-int8": {"target": "cuda:sm_90", "quantize": "int8-per-tensor"},
}


@dataclass(frozen=True)
class Case:
    model: Any
    examples: Any
    options: Mapping[str, Any]


def cases() -> dict[str, Case]:
    found: dict[str, Case] = {}
    for make in every_template.ALL:
        settings = _FLOAT_SETTINGS | (_INT8_SETTINGS if make in every_template.WITH_WEIGHTS else {})
        found |= {f"{make.__name__}-{n}": Case(*make(), own) for n, own in settings.items()}
    for name in ("bert_mini", "dlrm"):
        found |= {f"{name}-{n}": Case(name, None, own) for n, own in _FLOAT_SETTINGS.items()}
    found["resnet18-cpu"] = Case("resnet18", None, _CPU)
    found["bert_mini-cpu-int8"] = Case("bert_mini", None, _INT8_SETTINGS["cpu-int8"])
    unfused = _CPU | {"no_fuse": "all"}
    return found | {"attentions-cpu-unfused": Case(*every_template.attentions(), unfused)}


def record(name: str, case: Case, folder: Path) -> None:
    with scratch_folder() as scratch, warnings.catch_warnings(action="ignore"):
        (log := scratch / "empty.jsonl").touch()
        options: dict[str, Any] = {**case.options, "log": log}
        # NVRTC does not always compile one source alike, so a GPU's module keeps only the source,
        # and must not run.
        with (
            mock.patch("fusetune.backends.cuda.toolchain.Toolchain.fatbin", return_value=b""),
            mock.patch("fusetune.system.driver.local_gpu", side_effect=NoGpuError("it is hidden")),
            mock.patch("fusetune.pipeline.stages.Selection", wraps=Selection) as selection,
        ):
            module = fusetune.build(case.model, case.examples, output=scratch / "m.so", **options)
        compile_cuda.cache_clear()
        # The manifest names versions, and may gain fields, with no change to the code.
        remove_manifest(scratch / "m.so")
        library = (scratch / "m.so").read_bytes()
    candidates, *_ = selection.call_args.args
    (graph,) = candidates.graphs
    lines = [
        f"{kernel.name} {kernel.ops} {kernel.template} {kernel.knobs}" for kernel in module.kernels
    ]
    lines += [f"{_digest(call.workload.key)} {call.inputs} {call.outputs}" for call in graph.calls]
    lines += [*map(str, graph.refusals), f"{graph.operators} operators, module {_digest(library)}"]
    (folder / f"{name}.txt").write_text("\n".join([*lines, ""]))
    for task in candidates.tasks:
        path = folder / f"kernel-{task.device.isa}-{_digest(task.workload.key)}.txt"
        if not path.exists():
            path.write_text("\n".join([*_kernel(task), ""]))


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]


def _kernel(task: Task) -> Iterator[str]:
    workload, rng = task.workload, np.random.default_rng(0)
    yield from (workload.key, f"{workload.flops} operations, {workload.touched_bytes} bytes")
    yield f"searched as {_digest(workload.skeleton().key)}"
    for template, table in zip(task.templates, task.features, strict=True):
        space, rows = list(template.space), table.rows.astype(np.float32)
        yield f"\n{template.name} {template.revision}: {len(space)} schedules"
        yield f"space {_digest(json.dumps(space))}, estimates {_digest(rows.tobytes())}"
        for position in dict.fromkeys([rows[:, 0].argmin(), rng.integers(len(space))]):
            yield from _code(Schedule(template, space[position]))


def _code(schedule: Schedule) -> Iterator[str]:
    template, knobs = schedule.template, schedule.knobs
    rng = np.random.default_rng(0)
    yield f"\n{knobs}: {len(template.launches(knobs))} launches"
    for position, operand in enumerate(template.workload.inputs):
        if operand.constant:
            weights = rng.integers(-9, 10, operand.size).astype(operand.dtype)
            packed = template.pack(knobs, position, weights)
            yield f"input {position} packs to {_digest(packed.tobytes())}"
    yield backend_for(template.device).source(schedule.function, "kernel")
