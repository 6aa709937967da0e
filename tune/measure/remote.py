"""The devices that `fusetune serve` offers to a TVM RPC tracker, as runners.

A job goes out as a pickle, with the files that it names. What comes back is only JSON.
"""

from __future__ import annotations

import io
import json
import pickle
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from tvm import rpc

from fusetune.core.device import Device, device_from_json
from fusetune.core.errors import FusetuneError, summarize
from fusetune.measure.runners import Job, LostError, Runners
from fusetune.measure.worker import JobError
from fusetune.records.record import Timing
from fusetune.system.address import Address
from fusetune.system.versions import versions

T = TypeVar("T")

DESCRIBE, TIME = "fusetune.describe", "fusetune.time"
_CONNECT_SECONDS, _FREE_SECONDS = 15, 10
_SLACK_SECONDS = 240
"""For uploads, and for the server to start a new worker."""


def within(seconds: float, action: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Run `action` in a daemon thread, which can be left behind: TVM's RPC has no time-outs."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    thread, deadline = threading.Thread(target=run, daemon=True), time.monotonic() + seconds
    thread.start()
    while thread.is_alive() and time.monotonic() < deadline and not (stop and stop.is_set()):
        thread.join(0.1)
    return future.result(0)


def _uploaded(name: str) -> Path:
    """Runs on the server, whose current folder takes the uploads."""
    return Path(name).absolute()


class RemoteRunner:
    def __init__(self, session: Any, label: str) -> None:
        self._session, self._label = session, label
        self._uploaded: set[Path] = set()
        self._stop = threading.Event()

    def ask(self, timeout: float, function: str, *args: Any) -> Any:
        files: list[Path] = []

        class Pickler(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if not isinstance(value, Path):
                    return NotImplemented
                files.append(value)
                return _uploaded, (value.name,)

        Pickler(request := io.BytesIO()).dump(args)

        def exchange() -> Any:
            for file in set(files) - self._uploaded:
                self._session.upload(str(file))
                self._uploaded.add(file)
            return json.loads(str(self._session.get_function(function)(request.getvalue())))

        try:
            return within(timeout + _SLACK_SECONDS, exchange, self._stop)
        except AttributeError as error:
            raise LostError(f"{self._label} was not started by `fusetune serve`") from error
        except Exception as error:
            raise LostError(f"{self._label} was lost ({summarize(error)})") from error

    def time(self, timeout: float, job: Job, *args: Any) -> list[Timing]:
        answer = self.ask(timeout, TIME, timeout, job, *args)
        if "error" in answer:
            raise JobError(*answer["error"])
        return [Timing(**each) for each in answer["timings"]]

    def interrupt(self) -> None:
        self._stop.set()

    def close(self) -> None:
        """The server is free again once nothing refers to its session."""
        self._session = None


def connect(address: Address, target: str | None, threads: int | None) -> tuple[Device, Runners]:
    """Take all the free devices of a key that are of its most common kind."""
    try:
        socket.create_connection((address.host, address.port), _CONNECT_SECONDS).close()
        sessions = within(_FREE_SECONDS + 2 * _CONNECT_SECONDS, lambda: _free_sessions(address))
    except (OSError, RuntimeError) as error:
        raise FusetuneError(
            f"no RPC tracker answers at {address.host}:{address.port} ({summarize(error)}); start "
            "one with `fusetune serve --tracker`"
        ) from error
    devices, notes = {}, []
    for session in sessions:
        runner = RemoteRunner(session, f"a device of the key {address.key!r}")
        try:
            answer = runner.ask(0, DESCRIBE, target, threads)
        except LostError as error:
            answer = {"error": str(error)}
        if "error" in answer:
            notes.append(answer["error"])
        elif answer["versions"] != versions():
            notes.append(f"a server has {answer['versions']}, and this machine {versions()}")
        else:
            devices[runner] = device_from_json(answer["device"])
    if not devices:
        raise FusetuneError(f"no device of the key {address.key!r} can be used: {notes[0]}")
    device = max(sorted(devices.values(), key=repr), key=list(devices.values()).count)
    notes += [
        f"{each} was left out, since it is not {device}" for each in {*devices.values()} - {device}
    ]
    return device, Runners([runner for runner, each in devices.items() if each == device], notes)


def _free_sessions(address: Address) -> list[Any]:
    with closing(rpc.connect_tracker(address.host, address.port)) as tracker:

        def free() -> int:
            return int(tracker.summary()["queue_info"].get(address.key, {}).get("free", 0))

        deadline = time.monotonic() + _FREE_SECONDS
        while not (count := free()) and time.monotonic() < deadline:
            time.sleep(0.2)
        if not count:
            keys = sorted(tracker.summary()["queue_info"])
            raise FusetuneError(
                f"the tracker has no free device of the key {address.key!r} (its keys are {keys}); "
                f"offer one with `fusetune serve --rpc {address}`"
            )
        return [tracker.request(address.key, max_retry=1) for _ in range(count) if free()]
