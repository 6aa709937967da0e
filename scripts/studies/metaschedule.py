"""Gives stock MetaSchedule some time, and fusetune a twentieth of it with no records at all.

    python scripts/study.py metaschedule matmul convolution --seconds 200
    python scripts/study.py metaschedule resnet18 --seconds 1200
    python scripts/study.py metaschedule kernels.py:distances --trials 1000

MetaSchedule gets the same graph, with TVM's own fusion, batch norms folded, and its defaults
otherwise. It ends with the first round past the limit. Both modules are then timed in turns.
With a function in TVMScript, it has `--trials` instead, and fusetune 10 s and its usual model.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import runpy
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from harness.turns import time_round

_SHARE, _TURNS, _KERNEL_BUDGET = 20, 15, "10s"
_TRIALS_A_ROUND = 16
"""A quarter of the default, with which most of ResNet-18's kernels would get no round."""


def _skip_intrinsics() -> None:
    """Importing them all takes a minute in every worker. The rules for VNNI name those of x86."""
    import tvm

    if (name := "tvm.s_tir.tensor_intrin") not in sys.modules:
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(Path(tvm.__file__).parent / "s_tir" / "tensor_intrin")]
        importlib.import_module(f"{name}.x86")


def builder(workers: int | None = None) -> Any:
    """Its workers cannot import this module, so they get the initializer's code."""
    _skip_intrinsics()
    importlib.import_module("cloudpickle").register_pickle_by_value(sys.modules[__name__])
    builders = importlib.import_module("tvm.s_tir.meta_schedule.builder")
    return builders.LocalBuilder(max_workers=workers, initializer=_skip_intrinsics)


def _subject(name: str) -> tuple[Any, Any]:
    import torch
    from torch import nn

    from fusetune.frontends import builtin

    if name == "matmul":
        return nn.Sequential(nn.Linear(384, 1536), nn.ReLU()).eval(), torch.randn(128, 384)
    if name == "convolution":
        return nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU()).eval(), torch.randn(
            1, 128, 28, 28
        )
    network = builtin.create(name)
    return network, torch.randn(1, 3, 224, 224)


def _target() -> Any:
    import tvm

    from fusetune.system.host import physical_cores

    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": physical_cores()})


def _metaschedule(module: Any, seconds: float, folder: str) -> tuple[Any, float, int]:
    """Return the tuned function, the seconds that the search took, and its trials."""
    import tvm
    from tvm import relax

    _skip_intrinsics()
    ms, passes = importlib.import_module("tvm.s_tir.meta_schedule"), relax.transform
    with (target := _target()):
        module = relax.get_pipeline("zero")(passes.ConvertToDataflow(1)(module))
    database, start = ms.database.MemoryDatabase(), time.monotonic()

    def stop(*_: Any) -> None:
        if time.monotonic() - start > seconds:
            raise RuntimeError("the time is up")

    derived = importlib.import_module("tvm.ir.utils").derived_object
    clock = derived(type("Clock", (ms.measure_callback.PyMeasureCallback,), {"apply": stop}))
    try:
        ms.relax_integration.tune_relax(
            module,
            {},
            target,
            folder,
            10**6,
            num_trials_per_iter=_TRIALS_A_ROUND,
            builder=builder(),
            database=database,
            measure_callbacks=[*ms.MeasureCallback.create("default"), clock()],
            seed=1,
        )
    except RuntimeError:
        if time.monotonic() - start < seconds:
            raise
    spent = time.monotonic() - start
    with target, database:
        tuned = passes.MetaScheduleApplyDatabase(enable_warning=True)(module)
    built = relax.build(tuned, target, relax_pipeline="default")
    return relax.VirtualMachine(built, tvm.cpu())["main"], spent, len(database)


def compare(name: str, seconds: float, folder: str) -> dict[str, Any]:
    import tvm

    from fusetune.frontends.inputs import Given, collect_hints
    from fusetune.frontends.resolve import import_model
    from fusetune.fusion.ir.graph import Graph
    from fusetune.fusion.rewrites.fold_batch_norm import fold_batch_norm

    network, x = _subject(name)
    graph = Graph.from_module(import_model(network, Given(collect_hints(x)))[0].module)
    folded = fold_batch_norm(graph, into_weights=True)
    theirs, spent, trials = _metaschedule(
        folded.extract(folded.params, list(folded.bindings.items())), seconds, folder
    )
    ours, summary = _fusetune(network, x, min(spent, seconds) / _SHARE, folder)
    calls = partial(theirs, tvm.runtime.tensor(x.numpy())), partial(ours, x.numpy())
    np.testing.assert_allclose(calls[0]().numpy(), calls[1](), rtol=1e-2, atol=1e-3)
    turns = np.median([list(map(time_round, calls)) for _ in range(_TURNS)], axis=0)
    return {
        "model": name,
        "metaschedule": {"seconds": spent, "trials": trials, "ms": turns[0]},
        "fusetune": {**summary, "ms": turns[1]},
    }


def compare_kernel(name: str, trials: int, folder: str) -> dict[str, Any]:
    """The function's outputs are its last buffers."""
    import tvm

    import fusetune
    from fusetune.core.arrays import aligned
    from fusetune.system.host import physical_cores

    _skip_intrinsics()
    ms, (path, attribute) = importlib.import_module("tvm.s_tir.meta_schedule"), name.rsplit(":", 1)
    function, target, start = runpy.run_path(path)[attribute], _target(), time.monotonic()
    cores = physical_cores()
    workers = {"builder": builder(cores), "num_tuning_cores": cores}
    database = ms.tune_tir(function, target, folder, trials, **workers, seed=1)
    spent = time.monotonic() - start
    theirs = tvm.compile(ms.tir_integration.compile_tir(database, function, target).mod, target)
    ours = fusetune.tune(function, target="cpu", budget=_KERNEL_BUDGET, log=f"{folder}/log.jsonl")
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x.shape).astype(x.dtype) for x in (*ours.inputs, *ours.outputs)]
    tensors = list(map(tvm.runtime.tensor, arrays))
    calls = partial(theirs, *tensors), partial(ours, *map(aligned, arrays[: len(ours.inputs)]))
    turns = np.median([list(map(time_round, calls)) for _ in range(_TURNS)], axis=0)
    np.testing.assert_allclose(tensors[-1].numpy(), calls[1](), rtol=1e-2, atol=1e-2)
    return {
        "model": name,
        "metaschedule": {"seconds": spent, "trials": len(database), "ms": turns[0]},
        "fusetune": {"ms": turns[1]},
    }


def _fusetune(network: Any, x: Any, seconds: float, folder: str) -> tuple[Any, dict[str, Any]]:
    import io

    import torch

    import fusetune
    from fusetune.cli.main import main

    source, module = Path(folder, "model.pt2"), Path(folder, "module.so")
    torch.export.save(torch.export.export(network, (x,)), source)
    options = [f"--budget={seconds:.1f}", f"--log={folder}/log.jsonl", "--no-shipped-records"]
    with redirect_stdout(text := io.StringIO()):
        if main(["tune", str(source), "--target=cpu", *options, f"--output={module}", "--json"]):
            sys.exit(1)
    summary = json.loads(text.getvalue())
    return fusetune.load(module), {
        key: summary[key] for key in ("search_seconds", "ranking_seconds", "trials")
    }


def main(parser: argparse.ArgumentParser) -> None:
    from fusetune.system.host import physical_cores

    parser.add_argument("models", nargs="+", help="matmul, convolution, resnet18 or FILE.py:NAME")
    parser.add_argument("--trials", type=int, default=1000, help="for a function (default: 1000)")
    parser.add_argument(
        "--seconds", type=float, default=200, help="for MetaSchedule (default: 200)"
    )
    options = parser.parse_args()
    # TVM's own default is half the cores.
    os.environ["TVM_NUM_THREADS"] = str(physical_cores())
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            if ":" in name:
                result = compare_kernel(name, options.trials, folder)
            else:
                result = compare(name, options.seconds, folder)
        print(json.dumps(result), flush=True)
