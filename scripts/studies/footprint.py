"""Measures what a module costs beside its arithmetic: calls, loading and memory.

    python scripts/study.py footprint resnet50
    python scripts/study.py footprint resnet50 --dim batch=1..32

Each figure comes from a new process that imports only the engine. Memory is resident memory.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import fusetune
from fusetune.core.arrays import Array, aligned, random_array
from fusetune.core.size import spelled_sizes

T = TypeVar("T")
_SEQUENCES, _HEADS, _HEAD_WIDTH = (256, 512, 1024, 2048, 4096), 8, 64


def megabytes(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e6


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def random_inputs(module: fusetune.Module) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {spec.name: aligned(random_array(spec, rng)) for spec in module.inputs}


def calls(path: Path) -> str:
    module = fusetune.load(path)
    (x,) = random_inputs(module).values()
    timeit.timeit(lambda: module(x), number=1000)
    before = megabytes("VmRSS")
    seconds = timeit.repeat(lambda: module(x), number=1000, repeat=100)
    growth = megabytes("VmRSS") - before
    return f"{1e3 * np.median(seconds):.1f} µs a call; 100,000 calls add {growth:.2f} MB"


def loading(path: Path, inputs: Mapping[str, Array], threads: int) -> str:
    run: Callable[[Any], object]
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        before, start = megabytes("VmRSS"), time.perf_counter()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        run = lambda given: session.run(None, given)  # noqa: E731
    else:
        load = fusetune.load
        before, start = megabytes("VmRSS"), time.perf_counter()
        run = load(path).run
    seconds = time.perf_counter() - start
    for _ in range(10):
        run(inputs)
    return (
        f"loads in {seconds:.2f} s; {before:.0f} MB after imports, {megabytes('VmRSS'):.0f} MB "
        f"after ten calls, {megabytes('VmHWM'):.0f} MB at the peak"
    )


def scratch(path: Path) -> str:
    module = fusetune.load(path)
    inputs = random_inputs(module)
    # This starts the peak anew.
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    (output,) = module.run(inputs).values()
    return f"a call adds {megabytes('VmHWM') - before:.1f} MB, {output.nbytes / 1e6:.1f} its output"


def growing(path: Path) -> list[str]:
    """Call a module with ranges at ever larger sizes, and at last at the smallest again."""
    from fusetune.runtime.picker import specs_at

    load, rng, lines = fusetune.load, np.random.default_rng(0), []
    before = megabytes("VmRSS")
    module = load(path)
    for share in (0, 0.25, 0.5, 1, 0):
        sizes = {r.name: r.sizes[max(0, round(share * len(r.sizes)) - 1)] for r in module.ranges}
        specs = specs_at(module.variants, sizes)
        module.run({spec.name: random_array(spec, rng) for spec in specs})
        lines.append(f"after {spelled_sizes(sizes)}: {megabytes('VmRSS') - before:.0f} MB")
    return lines


def report(model: str, threads: int, log: str | None, folder: Path) -> None:
    import torch

    from harness.torch_models import export_onnx

    class Attention(torch.nn.Module):
        def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            scores: torch.Tensor = q @ k.mT / _HEAD_WIDTH**0.5
            return scores.softmax(-1) @ v

    path, onnx = folder / "model.so", folder / "model.onnx"
    settings: dict[str, Any] = {"threads": threads, "log": log, "output": path}
    fusetune.build(torch.nn.ReLU().eval(), torch.randn(16), **settings)
    print("one operator:", in_new_process(calls, path), flush=True)
    inputs = random_inputs(fusetune.build(model, **settings))
    export_onnx(model, inputs, onnx)
    for engine, file in (("fusetune", path), ("ONNX Runtime", onnx)):
        print(f"{model}, {engine}:", in_new_process(loading, file, inputs, threads), flush=True)
    for tokens in _SEQUENCES:
        examples = tuple(torch.randn(1, _HEADS, tokens, _HEAD_WIDTH) for _ in "qkv")
        fusetune.build(Attention().eval(), examples, **settings)
        print(f"attention, {tokens} tokens:", in_new_process(scratch, path), flush=True)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="built-in, hf:ORG/NAME or FILE.py:NAME")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--log", help="the record log (default: fusetune's own)")
    parser.add_argument(
        "--dim", action="append", metavar="NAME=LOW..HIGH", help="measure only how memory grows"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.dim:
            report(options.model, options.threads, options.log, Path(folder))
            return
        path, settings = Path(folder, "model.so"), {"threads": options.threads, "log": options.log}
        fusetune.build(options.model, dim=options.dim, output=path, **settings)
        print("\n".join(in_new_process(growing, path)))
