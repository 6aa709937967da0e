"""Checks this machine's GPU in about ten minutes, and writes a report and a log to share.

It runs the tests of each path that has not met hardware. It then tunes a few models, and as many of
a folder's problems as there is time for, and times each beside eager torch and Inductor. A problem
is a file in KernelBench's form, which is run as Python. TF32 is allowed to all sides or to none.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fusetune
from fusetune.core.errors import FusetuneError
from fusetune.core.precision import FULL, TF32
from fusetune.system import driver

Row = dict[str, Any]

_TESTS = Path(__file__).parents[2] / "tests"
PATHS = {
    "Programs": "programs/test_random_programs.py programs/test_as_written.py",
    "Split reductions, scans and scatters": "programs/test_on_a_gpu.py",
    "Sorts": "programs/test_order.py",
    "Graphs, streams, captures and index checks": "runtime/test_cuda_calls.py",
    "Whole modules, in each precision": "runtime/test_cuda_module.py",
    "Products, with TF32 and bf16": "schedules/test_cuda_templates.py",
    "wgmma and pipelined attention": "schedules/test_warpgroup_templates.py",
    "Integers": "schedules/test_integer_templates.py",
    "Decoders' kernels": "schedules/test_decoder_templates.py",
    "Long sums": "schedules/test_long_sums.py",
    "Timing candidates, and stopping one that hangs": "measure/test_measurer.py",
    "Ranges": "ranges",
    "Modules of earlier releases": "released",
}
_MODELS = ("mlp", "resnet18", "bert_mini")
_LARGEST_DRAW = 3
"""It is a pixel, and an index into any table."""
_SHARE_OF_TESTS, _TURN_SECONDS, _TURNS = 0.4, 0.05, 5


def _tested(files: str, deadline: float) -> str:
    own = (str(_TESTS / each) for each in files.split())
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not slow", "-q", "--tb=line", *own]
    try:
        finished = subprocess.run(
            command, capture_output=True, text=True, timeout=max(deadline - time.time(), 0)
        )
    except subprocess.TimeoutExpired:
        return "out of time"
    *lines, totals = (finished.stdout or finished.stderr).splitlines()
    return "; ".join([totals, *(each for each in lines if each.startswith(("FAILED", "ERROR")))])


def _load(name: str) -> tuple[Any, tuple[Any, ...]]:
    """Return a network and its inputs."""
    import torch

    from fusetune.frontends import builtin

    torch.manual_seed(0)
    if name in builtin.NAMES:
        described: Any = builtin.inputs(name)
        hints, sizes = described
        shapes = ([sizes.get(n, n) for n in each.shape] for each in hints)
        types = (getattr(torch, each.dtype) for each in hints)
        drawn = (torch.rand(s).mul(_LARGEST_DRAW).to(t) for s, t in zip(shapes, types, strict=True))
        return builtin.create(name), tuple(drawn)
    names = runpy.run_path(name)
    return names["Model"](*names["get_init_inputs"]()).eval(), tuple(names["get_inputs"]())


def _microseconds(calls: dict[str, Callable[[], object]], wait: Callable[[], None]) -> Row:
    """Each engine queues calls for a turn, and then waits for them."""

    def turn(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    counts = {n: int(_TURN_SECONDS / min(turn(c, 1), turn(c, 1))) + 1 for n, c in calls.items()}
    turns = [{n: turn(call, counts[n]) for n, call in calls.items()} for _ in range(_TURNS)]
    return {name: 1e6 * statistics.median(each[name] for each in turns) for name in calls}


def measured(name: str, options: argparse.Namespace) -> Row:
    """The peers take part only where torch can use the GPU."""
    import torch
    import tvm

    from fusetune.runtime.cuda_context import start_cuda

    network, inputs = _load(name)
    own = {"precision": options.precision, "log": options.out / "trials.jsonl"}
    module = fusetune.tune(network, inputs, target="cuda", budget=options.budget, **own)
    if not torch.cuda.is_available():
        tensors = (each for each in inputs if isinstance(each, torch.Tensor))
        arrays = [tvm.runtime.tensor(each.numpy(), start_cuda()) for each in tensors]
        return _microseconds({"fusetune": lambda: module(*arrays)}, module.synchronize)
    is_allowed = options.precision == TF32.name
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    given = [each.cuda() if isinstance(each, torch.Tensor) else each for each in inputs]
    arrays = [each for each in given if isinstance(each, torch.Tensor)]
    compiled = torch.compile(network.cuda(), options={"freezing": True, "triton.cudagraphs": True})
    calls: dict[str, Callable[[], object]] = {
        "fusetune": lambda: module(*arrays),
        "eager": lambda: network(*given),
        "Inductor": lambda: compiled(*given),
    }
    with torch.inference_mode():
        return _microseconds(calls, torch.cuda.synchronize)


def _rows(names: Sequence[str], options: argparse.Namespace, deadline: float) -> Iterator[Row]:
    """A process measures one after another. If it dies, a new one starts at the next."""
    results = options.out / "results.jsonl"
    while names and time.time() < deadline:
        results.write_text("")
        command = [sys.executable, str(_TESTS.parent / "scripts" / "study.py"), "gpu_check"]
        command += [f"--{n}={getattr(options, n)}" for n in ("out", "budget", "precision")]
        try:
            status = subprocess.run([*command, "--only", *names], timeout=deadline - time.time())
            last = {"error": f"its process ended with status {status.returncode}"}
        except subprocess.TimeoutExpired:
            last = {"error": "out of time"}
        done = [*map(json.loads, results.read_text().splitlines()), last]
        yield from ({"name": name, **row} for name, row in zip(names, done, strict=False))
        names = names[len(done) :]
    results.unlink(missing_ok=True)


def _report(tests: dict[str, str], rows: Sequence[Row], skipped: int, precision: str) -> str:
    lines = [f"# fusetune on {driver.local_gpu()}", "", "| path | tests |", "| --- | --- |"]
    lines += [f"| {path} | {result} |" for path, result in tests.items()]
    lines += ["", f"Times are in µs, in {precision}. There was no time for {skipped} more.", ""]
    lines += ["| model | fusetune | eager | Inductor | speed-up |", "| --- " * 5 + "|"]
    for row in rows:
        times = [f"{row[n]:.1f}" if n in row else "" for n in ("fusetune", "eager", "Inductor")]
        peer = min(row.get("eager", 0), row.get("Inductor", 0))
        verdict = f"{peer / row['fusetune']:.2f}×" if peer else row.get("error", "no peer ran")
        lines.append(f"| {' | '.join([Path(row['name']).stem, *times, verdict])} |")
    return "\n".join(lines) + "\n"


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--problems", type=Path, metavar="FOLDER", help="as KernelBench's level1")
    add("--models", nargs="*", default=_MODELS, metavar="NAME", help="built-in ones")
    add("--paths", nargs="*", default=PATHS, choices=PATHS, metavar="PATH", help="of the report")
    add("--minutes", type=float, default=9.5, help="for everything (default: 9.5)")
    add("--budget", default="8s", help="for each search (default: 8s)")
    add("--precision", choices=[FULL.name, TF32.name], help="default: tf32 from sm_80 on")
    add("--out", type=Path, default=Path("gpu-check"), help="a folder (default: gpu-check)")
    add("--only", nargs="+", help=argparse.SUPPRESS)
    options, start = parser.parse_args(), time.time()
    if (gpu := driver.gpu_here()) is None:
        parser.error("there is no GPU; `fusetune doctor` says why")
    if options.problems and not options.problems.is_dir():
        parser.error(f"{options.problems} is not a folder")
    options.precision = (
        options.precision or (TF32 if gpu.capability >= TF32.oldest_capability else FULL).name
    )
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.only or ():
        try:
            row = measured(name, options)
        except FusetuneError as error:
            row = {"error": " ".join(str(error).split())}
        with (options.out / "results.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
    if options.only:
        return

    deadline = start + 60 * options.minutes * _SHARE_OF_TESTS
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda path: _tested(PATHS[path], deadline), options.paths)
        tests = dict(zip(options.paths, results, strict=True))
    problems = sorted(map(str, options.problems.rglob("*.py"))) if options.problems else []
    names = [*options.models, *random.Random(0).sample(problems, len(problems))]
    rows = list(_rows(names, options, start + 60 * options.minutes))
    report = _report(tests, rows, len(names) - len(rows), options.precision)
    (options.out / "report.md").write_text(report, "utf-8")
    print(report)
    if (trials := options.out / "trials.jsonl").exists():
        best = ["records", "best", str(trials), "-o", str(options.out / "records.jsonl")]
        subprocess.run([sys.executable, "-m", "fusetune", *best], check=True)
    has_failed = any("FAILED" in each or "ERROR" in each for each in tests.values())
    sys.exit(has_failed)
