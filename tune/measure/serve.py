"""Runs TVM's RPC tracker, or its server with the two functions that `--rpc` calls."""

from __future__ import annotations

import json
import math
import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any, NoReturn

import tvm
from tvm.rpc.server import PopenRPCServerState
from tvm.rpc.tracker import PopenTrackerServerState

from fusetune.backends.targets import check_measurable, resolve_device
from fusetune.core.device import Device
from fusetune.core.errors import FusetuneError, summarize
from fusetune.measure.remote import DESCRIBE, TIME, within
from fusetune.measure.runners import LocalRunner
from fusetune.measure.worker import JobError
from fusetune.system.address import Address
from fusetune.system.driver import gpu_index
from fusetune.system.scratch import scratch_folder
from fusetune.system.versions import versions

_DESCRIBE_SECONDS = 60

# TVM forks for each client. Its jobs go on to a worker, since a crash would end the server too.
_runner = cache(LocalRunner)
_gpu = 0
"""The one that this client's target names."""


def _local_device(target: str | None, threads: int | None) -> Device:
    device = resolve_device(target, threads)
    try:
        check_measurable(device, gpu_index(target) or 0)
    except FusetuneError as error:
        raise JobError("error", f"on the server, {error}") from error
    return device


def _describe(request: bytes) -> str:
    global _gpu
    target, threads = pickle.loads(request)
    try:
        device = _runner(0).call(_DESCRIBE_SECONDS, _local_device, target, threads)
    except JobError as error:
        return json.dumps({"error": str(error)})
    _gpu = gpu_index(target) or 0
    return json.dumps({"device": asdict(device), "versions": versions()})


def _time(request: bytes) -> str:
    try:
        timings = _runner(_gpu).time(*pickle.loads(request))
        return json.dumps({"timings": list(map(asdict, timings))})
    except JobError as error:
        return json.dumps({"error": [error.kind, str(error)]})


def _started(make: Callable[[], Any], where: str) -> Any:
    """TVM's threads inherit from a daemon thread that they do not keep the process alive."""
    try:
        return within(math.inf, make)
    except (OSError, ValueError, OverflowError) as error:
        raise FusetuneError(f"cannot listen on {where}: {summarize(error)}") from error


def run_tracker(host: str, ports: range, announce: Callable[[int], None]) -> None:
    state = _started(
        lambda: PopenTrackerServerState(host, ports.start, ports.stop, True),
        f"{host}:{ports.start}",
    )
    announce(state.port)
    state.thread.join()


def run_server(
    tracker: Address, host: str, ports: range, announce: Callable[[int], None]
) -> NoReturn:
    tvm.register_global_func(DESCRIBE, _describe, override=True)
    tvm.register_global_func(TIME, _time, override=True)
    settings = {"tracker_addr": (tracker.host, tracker.port), "key": tracker.key, "silent": True}
    # Only by a fork does the process that TVM starts for a client get those two functions.
    multiprocessing.set_start_method("fork", force=True)
    with scratch_folder() as folder:
        # TVM keeps each client's uploads in a temporary folder.
        tempfile.tempdir = str(folder)
        # Its loop ends when a client breaks off, or the tracker stays away for a minute.
        while True:
            state = _started(
                lambda: PopenRPCServerState(host, ports.start, ports.stop, **settings),
                f"{host}:{ports.start}",
            )
            announce(state.port)
            state.thread.join()
            state.sock.close()
            time.sleep(1)
