"""Times engines side by side.

Each has a process of its own on the same CPUs. They take turns in short rounds, and the idle ones
are suspended, since their thread pools would spin.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from harness.engines import ENGINES, Call, Inputs, Subject

ROUND_SECONDS = 0.3

Start = Callable[[], Sequence[Any]]
"""Readies an engine, and returns the arguments of its jobs."""
Job = Callable[..., Any]
"""What an engine does in its turn."""
InTurn = Callable[[Job], dict[str, Any]]


@dataclass(frozen=True)
class Result:
    """The median and quartiles of the rounds' medians, and the errors against the reference:
    their mean over the samples, and the worst.

    `paired_ratio` is the median of each round's time over the first engine's in that round.
    """

    median_ms: float
    low_ms: float
    high_ms: float
    relative_error: float
    worst_error: float
    paired_ratio: float


def time_round(call: Call, _: Inputs | None = None) -> float:
    call()
    times: list[float] = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline or len(times) < 3:
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times))


def _started(engine: str, subject: Subject, inputs: Inputs) -> tuple[Call, dict[str, Array]]:
    if subject.target == "cpu":
        os.sched_setaffinity(0, one_cpu_per_core()[: subject.threads])
    inputs = dict(inputs)
    calls = ENGINES[engine](subject, inputs)
    # A peer may compile, and then capture its graph, in its first few calls.
    for each in calls * 3 if subject.target == "cuda" else ():
        each()
    return min(calls, key=time_round) if len(calls) > 1 else calls[0], inputs


def _serve(start: Start, connection: Connection) -> None:
    arguments = start()
    connection.send(None)
    while job := connection.recv():
        connection.send(job(*arguments))


def outputs_of(call: Call, _: Inputs) -> list[Array]:
    return [on_host(output) for output in call()]


def outputs_for(samples: Sequence[Inputs], call: Call, inputs: dict[str, Array]) -> list[Any]:
    """Only a CPU's engines read their inputs anew in each call. Elsewhere, give just one."""
    outputs = []
    for each in samples:
        inputs.update(each)
        outputs.append(outputs_of(call, inputs))
    return outputs


def on_host(output: Any) -> Array:
    # NumPy cannot take torch's bfloat16.
    output = output.cpu().double() if hasattr(output, "double") else output
    return np.array(output.numpy() if hasattr(output, "numpy") else output, np.float64)


def reference_outputs(subject: Subject, samples: Sequence[Inputs]) -> list[Any]:
    """Run ONNX Runtime, or for a GPU torch, on the CPU in fp32; or else the baseline."""
    engine, inputs = "baseline", dict(samples[0])
    if subject.baseline is None:
        engine = "onnxruntime" if subject.target == "cpu" else "torch"
        subject = replace(subject, target="cpu", precision="fp32")
    return outputs_for(samples, ENGINES[engine](subject, inputs)[0], inputs)


def one_cpu_per_core() -> list[int]:
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0), reverse=True):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[siblings.read_text() if siblings.exists() else cpu] = cpu
    return sorted(cores.values())


def _come_and_go() -> None:
    rng, memory = np.random.default_rng(0), np.ones(1 << 24, np.float32)
    while True:
        deadline = time.monotonic() + rng.exponential(0.3)
        while time.monotonic() < deadline:
            memory += 1
        time.sleep(rng.exponential(0.15))


@contextmanager
def busy_neighbour() -> Iterator[None]:
    """Keep a process beside us that streams 64 MB for two thirds of the time, in random bursts."""
    process = multiprocessing.get_context("spawn").Process(target=_come_and_go)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def taking_turns(
    subject: Subject, engines: Sequence[str], inputs: Inputs
) -> AbstractContextManager[InTurn]:
    """A job gets the engine's call, and the inputs that this reads."""
    return in_processes({each: partial(_started, each, subject, inputs) for each in engines})


@contextmanager
def in_processes(engines: Mapping[str, Start]) -> Iterator[InTurn]:
    """Give a function that has each engine do a job, in the opposite order to the last time."""
    context, children = multiprocessing.get_context("spawn"), list[tuple[str, int, Any]]()

    def in_turn(job: Job) -> dict[str, Any]:
        results = {}
        for engine, pid, connection in children:
            os.kill(pid, signal.SIGCONT)
            connection.send(job)
            results[engine] = connection.recv()
            os.kill(pid, signal.SIGSTOP)
        children.reverse()
        return results

    with ExitStack() as cleanup:
        for engine, start in engines.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(start, theirs))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            ours.recv()
            assert process.pid is not None
            os.kill(process.pid, signal.SIGSTOP)
            children.append((engine, process.pid, ours))
        yield in_turn


def relative_error(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    pairs = zip(outputs, expected, strict=True)
    return float(max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs))


def compare(
    subject: Subject, engines: Sequence[str], samples: Sequence[Inputs], rounds: int
) -> dict[str, Result]:
    """The last sample is timed."""
    with taking_turns(subject, engines, samples[0]) as in_turn:
        outputs = in_turn(partial(outputs_for, samples))
        times = [in_turn(time_round) for _ in range(rounds)]
    expected = reference_outputs(subject, samples)

    def result(engine: str) -> Result:
        low, median, high = np.quantile([each[engine] for each in times], [0.25, 0.5, 0.75])
        errors = list(map(relative_error, outputs[engine], expected))
        paired = np.median([each[engine] / each[engines[0]] for each in times])
        return Result(*map(float, (median, low, high, np.mean(errors), max(errors), paired)))

    return {engine: result(engine) for engine in engines}
