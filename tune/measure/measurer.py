"""Builds candidates on this machine, and has them verified and timed here or on others."""

from __future__ import annotations

import itertools
import math
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from fusetune.backends.registry import backend_for
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import FusedFunction
from fusetune.measure import jobs
from fusetune.measure.cases import writes_of
from fusetune.measure.jobs import Built
from fusetune.measure.runners import LocalRunner, Runners
from fusetune.measure.trials import Candidate, Trial
from fusetune.measure.worker import JobError, Worker
from fusetune.records.record import Failure, Timing
from fusetune.system import host
from fusetune.system.scratch import scratch_folder

T = TypeVar("T")

SLOWEST_OVER_ESTIMATE = 500
"""What runs so many times as long as was estimated is taken to hang."""
_MOST_BUILDERS = 6
_BUILD_SECONDS = 120
_REFERENCE_SECONDS = 600


class Measurer:
    """Builds a batch on all cores. Each device verifies and times one candidate at a time.

    This machine's CPU is timed only once the builders are idle, and other devices while they go on.
    A runner is a process of its own, so a kernel that crashes or hangs loses no other's build.
    """

    def __init__(
        self, remote: Runners | None = None, gpu: int = 0, run_timeout: float = 10
    ) -> None:
        self._run_timeout = run_timeout
        self._cleanup = ExitStack()
        self._folder = self._cleanup.enter_context(scratch_folder())
        self._numbers = itertools.count()
        self._cases: dict[Workload, Future[Path | JobError]] = {}
        self._built: dict[tuple[Workload, object], Future[Built | JobError]] = {}
        self._runners = remote or Runners([LocalRunner(gpu)])
        self._builders = [Worker() for _ in range(min(host.physical_cores(), _MOST_BUILDERS))]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for builder in self._builders:
            self._idle.put(builder)
        self._building = ThreadPoolExecutor(len(self._builders))
        self._running = ThreadPoolExecutor(self._runners.count)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._runners.interrupt()
        for builder in self._builders:
            builder.interrupt()
        for threads in (self._building, self._running):
            threads.shutdown(cancel_futures=True)
        self._runners.close()
        for builder in self._builders:
            builder.close()
        self._cleanup.close()

    @property
    def batch_size(self) -> int:
        return max(6, 2 * len(self._builders), 3 * self._runners.count)

    def measure(
        self, candidates: Sequence[Candidate], deadline: float = math.inf
    ) -> Iterator[Trial]:
        with suppress(TimeoutError):
            self._prepare(candidates, deadline)
            yield from _results(
                [self._running.submit(self._trial, c) for c in candidates], deadline
            )

    def confirm(
        self, finalists: Sequence[Candidate], deadline: float = math.inf
    ) -> Iterator[Trial]:
        with suppress(TimeoutError):
            self._prepare(finalists, deadline)
            for trials in _results([self._running.submit(self._confirmed, finalists)], deadline):
                yield from trials

    def _trial(self, candidate: Candidate) -> Trial:
        case = self._cases[candidate.function.workload].result()
        built = self._build(candidate).result()
        if isinstance(case, JobError):
            return Trial(candidate, None, str(case))
        if isinstance(built, JobError):
            return _failed(candidate, built, "build")
        job = jobs.verify_and_time, built, case, writes_of(candidate.function)
        try:
            (timing,) = self._runners.time(self._timeout(candidate), *job)
        except JobError as error:
            return _failed(candidate, error, "run")
        return Trial(candidate, timing)

    def _confirmed(self, finalists: Sequence[Candidate]) -> list[Trial]:
        builds = ((each, self._build(each).result()) for each in finalists)
        ready = [(candidate, built) for candidate, built in builds if isinstance(built, Built)]
        case = self._cases[finalists[0].function.workload].result()
        timings: Sequence[Timing] = ()
        # Which of them failed would be unknown, so their earlier trials then stand.
        with suppress(JobError):
            if not isinstance(case, JobError):
                timeout = 3 * sum(map(self._timeout, finalists))
                timings = self._runners.time(
                    timeout, jobs.time_finalists, [b for _, b in ready], case
                )
        pairs = zip(ready, timings, strict=False)
        return [
            Trial(candidate, replace(timing, confirmed=True)) for (candidate, _), timing in pairs
        ]

    def _timeout(self, candidate: Candidate) -> float:
        schedule = candidate.schedule
        return (
            self._run_timeout
            + SLOWEST_OVER_ESTIMATE * schedule.template.estimate(schedule.knobs).seconds
        )

    def _prepare(self, candidates: Sequence[Candidate], deadline: float) -> None:
        """Compile the candidates, and the references that are new. Return once timing may start."""
        work: list[Future[Any]] = []
        for candidate in candidates:
            if (workload := candidate.function.workload) not in self._cases:
                self._cases[workload] = self._building.submit(self._case, candidate.function)
            work += [self._cases[workload], self._build(candidate)]
        backends = (backend_for(each.schedule.template.device) for each in candidates)
        if self._runners.is_local and any(each.times_on_the_host for each in backends):
            list(_results(work, deadline))
            for builder in self._builders:
                builder.wait_until_ready()

    def _case(self, function: FusedFunction) -> Path | JobError:
        path = self._new_path(".npz")
        return self._on_builder(_REFERENCE_SECONDS, jobs.write_case, function, path) or path

    def _build(self, candidate: Candidate) -> Future[Built | JobError]:
        if (key := (candidate.function.workload, candidate.schedule.key)) not in self._built:
            schedule, path = candidate.schedule, self._new_path(".so")
            self._built[key] = self._building.submit(
                lambda: self._on_builder(_BUILD_SECONDS, jobs.build, schedule, path)
            )
        return self._built[key]

    def _on_builder(self, timeout: float, job: Callable[..., T], *args: Any) -> T | JobError:
        builder = self._idle.get()
        try:
            return builder.call(timeout, job, *args)
        except JobError as error:
            return error
        finally:
            self._idle.put(builder)

    def _new_path(self, suffix: str) -> Path:
        return self._folder / f"{next(self._numbers)}{suffix}"


def _results(futures: Iterable[Future[T]], deadline: float) -> Iterator[T]:
    timeout = None if deadline == math.inf else deadline - time.monotonic()
    return (future.result() for future in as_completed(futures, timeout))


def _failed(candidate: Candidate, error: JobError, stage: str) -> Trial:
    return Trial(candidate, Failure(stage if error.kind == "error" else error.kind), str(error))
