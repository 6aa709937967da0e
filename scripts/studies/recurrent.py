"""Times recurrent layers over a range of lengths, beside ONNX Runtime, OpenVINO and torch.

    python scripts/study.py recurrent [--steps 500] [--budget 20s]

Each module is built once for 1 to 5,000 steps, with no search unless there is a budget.
"""

from __future__ import annotations

import argparse
import importlib.util
import tempfile
import time
import warnings
from itertools import product
from pathlib import Path

import torch

import fusetune
from harness.engines import Subject
from harness.turns import compare
from models import recurrent_layers

_PEERS = ("onnxruntime", "openvino", "torch")


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("layers", nargs="*", default=["lstm", "gru"], help="default: lstm gru")
    add("--steps", type=int, default=500)
    add("--batch", type=int, nargs="+", default=[1, 16])
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--budget", help="of the search for each module")
    add("--rounds", type=int, default=7)
    options = parser.parse_args()
    peers = [each for each in _PEERS if importlib.util.find_spec(each)]
    print(
        "| layer | batch | threads | build | kernels | fusetune |",
        " | ".join(peers),
        "| speed-up |",
    )
    for name, batch, threads in product(options.layers, options.batch, options.threads):
        with tempfile.TemporaryDirectory() as folder:
            print(_row(name, batch, threads, peers, options, Path(folder)), flush=True)


def _row(
    name: str, batch: int, threads: int, peers: list[str], options: argparse.Namespace, folder: Path
) -> str:
    model, source = f"{recurrent_layers.__file__}:{name}", folder / "model.onnx"
    x = torch.randn(options.steps, batch, recurrent_layers.WIDTH)
    with warnings.catch_warnings(action="ignore"):
        network = getattr(recurrent_layers, name)()
        torch.onnx.export(network, (x,), source, input_names=["x"], dynamo=False)
    sizes = {"input": [f"x=steps,{batch},{x.shape[2]}"], "dim": ["steps=1..5000"]}
    make = fusetune.tune if options.budget else fusetune.build
    more = {"budget": options.budget} if options.budget else {}
    (folder / "log.jsonl").touch()
    start = time.perf_counter()
    module = make(model, threads=threads, log=folder / "log.jsonl", **sizes, **more)  # type: ignore[arg-type]
    seconds = time.perf_counter() - start
    module.save(folder / "module.so")
    subject = Subject(model, source, folder / "module.so", None, "cpu", threads, "fp32")
    results = compare(subject, ["fusetune", *peers], [{"x": x.numpy()}], options.rounds)
    times = " | ".join(f"{each.median_ms:.3g}" for each in results.values())
    speedup = min(results[each].paired_ratio for each in peers)
    about = f"{name} | {batch} | {threads} | {seconds:.1f} s | {len(module.kernels)}"
    return f"| {about} | {times} | {speedup:.2f}× |"
