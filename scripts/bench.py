"""Times fusetune beside ONNX Runtime, OpenVINO and eager torch, in fp32, from NumPy to NumPy.

    python scripts/bench.py resnet18 resnet50 model.onnx --threads 1 2 --budget 3m

Each engine has a process of its own on the same CPUs. They take turns in short rounds, and the
idle ones are suspended, since their thread pools would spin.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from fusetune.core.arrays import Array, random_array
from fusetune.core.errors import FusetuneError
from fusetune.frontends import builtin

Inputs = Mapping[str, Array]
Call = Callable[[Inputs], Sequence[Array]]

PEERS = ("onnxruntime", "openvino")
ROUND_SECONDS = 0.3


@dataclass(frozen=True)
class Subject:
    """One model at one thread count, in the form that each engine takes."""

    model: str
    onnx: Path
    module: Path
    threads: int


@dataclass(frozen=True)
class Result:
    """The median and quartiles of the rounds' medians, and the error against ONNX Runtime."""

    median_ms: float
    low_ms: float
    high_ms: float
    relative_error: float


def open_fusetune(subject: Subject) -> list[Call]:
    import fusetune

    module = fusetune.load(subject.module, threads=subject.threads)
    return [lambda inputs: list(module.run(inputs).values())]


def open_onnxruntime(subject: Subject) -> list[Call]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = subject.threads, 1
    session = onnxruntime.InferenceSession(subject.onnx, options, ["CPUExecutionProvider"])
    return [partial(session.run, None)]


def open_openvino(subject: Subject) -> list[Call]:
    # Importing its model converter would start its telemetry.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": subject.threads,
        # Its default is bfloat16 where the processor has it.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(subject.onnx, "CPU", settings).create_infer_request()
    return [lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()]


def open_torch(subject: Subject) -> list[Call]:
    import torch

    torch.set_num_threads(subject.threads)

    def call(network: torch.nn.Module, inputs: Inputs) -> list[Array]:
        with torch.inference_mode():
            return [network(*map(torch.from_numpy, inputs.values())).numpy()]

    layouts: list[Any] = [torch.contiguous_format, torch.channels_last]
    networks: list[Any] = [builtin.create(subject.model)[0] for _ in layouts]
    pairs = zip(networks, layouts, strict=True)
    return [partial(call, network.to(memory_format=layout)) for network, layout in pairs]


# An engine gives one call for each of its settings that is worth trying, and the fastest is timed.
ENGINES: dict[str, Callable[[Subject], list[Call]]] = {
    "fusetune": open_fusetune,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
    "torch": open_torch,
}


def time_round(call: Call, inputs: Inputs) -> float:
    call(inputs)
    times: list[float] = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline or len(times) < 3:
        call(inputs)
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times))


def serve(engine: str, subject: Subject, inputs: Inputs, connection: Connection) -> None:
    os.sched_setaffinity(0, one_cpu_per_core()[: subject.threads])
    call = min(ENGINES[engine](subject), key=lambda each: time_round(each, inputs))
    connection.send([np.array(output) for output in call(inputs)])
    while connection.recv():
        connection.send(time_round(call, inputs))


def one_cpu_per_core() -> list[int]:
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0), reverse=True):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[siblings.read_text() if siblings.exists() else cpu] = cpu
    return sorted(cores.values())


def compare(
    subject: Subject, engines: Sequence[str], inputs: Inputs, rounds: int
) -> dict[str, Result]:
    context = multiprocessing.get_context("spawn")
    children, outputs = {}, {}
    times: dict[str, list[float]] = {engine: [] for engine in engines}
    with ExitStack() as cleanup:
        for engine in engines:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(engine, subject, inputs, theirs))
            process.start()
            cleanup.callback(process.kill)
            theirs.close()
            outputs[engine] = ours.recv()
            assert process.pid is not None
            os.kill(process.pid, signal.SIGSTOP)
            children[engine] = process.pid, ours
        for number in range(rounds):
            for engine in reversed(engines) if number % 2 else engines:
                pid, connection = children[engine]
                os.kill(pid, signal.SIGCONT)
                connection.send(True)
                times[engine].append(connection.recv())
                os.kill(pid, signal.SIGSTOP)

    def result(engine: str) -> Result:
        low, median, high = map(float, np.quantile(times[engine], [0.25, 0.5, 0.75]))
        pairs = zip(outputs[engine], outputs["onnxruntime"], strict=True)
        errors = (np.linalg.norm(1.0 * a - b) / np.linalg.norm(1.0 * b) for a, b in pairs)
        return Result(median, low, high, float(max(errors)))

    return {engine: result(engine) for engine in engines}


def export_onnx(name: str, inputs: Inputs, path: Path) -> None:
    import torch

    examples = tuple(map(torch.from_numpy, inputs.values()))
    with redirect_stdout(sys.stderr):
        network = builtin.create(name)[0]
        torch.onnx.export(network, examples, path, input_names=list(inputs), verbose=False)


def make_module(model: str, threads: int, path: Path, options: argparse.Namespace) -> None:
    command = ["build"] if options.no_tune else ["tune", "--budget", options.budget]
    command += [model, "--threads", str(threads), "-o", str(path)]
    command += [f"--input={shape}" for shape in options.input]
    command += [f"--log={options.log}"] if options.log else []
    if subprocess.run([sys.executable, "-m", "fusetune", *command], stdout=sys.stderr).returncode:
        raise FusetuneError(f"could not make a module for {model}")


def bench(model: str, threads: int, options: argparse.Namespace) -> dict[str, Any]:
    import fusetune

    with tempfile.TemporaryDirectory() as folder:
        is_builtin = model in builtin.NAMES
        onnx = Path(folder, "model.onnx") if is_builtin else Path(model)
        subject = Subject(model, onnx, Path(folder, "module.so"), threads)
        make_module(model, threads, subject.module, options)
        rng = np.random.default_rng(0)
        inputs = {s.name: random_array(s, rng) for s in fusetune.load(subject.module).inputs}
        if is_builtin:
            export_onnx(model, inputs, onnx)
        engines = [
            e for e in ENGINES if importlib.util.find_spec(e) and (is_builtin or e != "torch")
        ]
        results = compare(subject, engines, inputs, options.rounds)
    ours = results["fusetune"].median_ms
    return {
        "model": model,
        "threads": threads,
        "engines": {e: asdict(r) | {"ratio": r.median_ms / ours} for e, r in results.items()},
        "speedup": min(results[peer].median_ms for peer in PEERS if peer in results) / ours,
    }


def describe(row: Mapping[str, Any]) -> str:
    lines = [f"{row['model']}, {row['threads']} thread(s): {row['speedup']:.2f}x the faster peer"]
    for engine, r in row["engines"].items():
        lines.append(
            f"  {engine:12} {r['median_ms']:8.3f} ms  (quartiles {r['low_ms']:.3f} to "
            f"{r['high_ms']:.3f})  ratio {r['ratio']:5.2f}  error {r['relative_error']:.1e}"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a built-in name or FILE.onnx")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("--budget", default="3m", help="for each model and thread count (default: 3m)")
    add("--no-tune", action="store_true", help="build from the log's records, with no search")
    add("--log", help="the record log (default: fusetune's own)")
    add("--input", action="append", default=[], metavar="NAME=SHAPE", help="as for fusetune tune")
    add("--rounds", type=int, default=20, help="turns that each engine takes (default: 20)")
    add("--json", action="store_true", help="print the results as JSON")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for model in options.models:
        if model not in builtin.NAMES and not model.lower().endswith(".onnx"):
            parser.error(f"{model} is neither FILE.onnx nor one of {', '.join(builtin.NAMES)}")
        if model in builtin.NAMES and not importlib.util.find_spec("onnxscript"):
            parser.error("the peers need the model as ONNX: pip install '.[bench]'")
    if not importlib.util.find_spec("openvino"):
        print("OpenVINO is left out; pip install '.[openvino]' adds it", file=sys.stderr)

    rows = []
    try:
        for model in options.models:
            for threads in options.threads:
                rows.append(bench(model, threads, options))
                print(describe(rows[-1]), file=sys.stderr if options.json else None, flush=True)
    except FusetuneError as error:
        sys.exit(f"error: {error}")
    except EOFError:
        sys.exit("error: an engine's process failed, as shown above")
    if options.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
