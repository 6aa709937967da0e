"""A long-lived child process that runs functions, and may crash or hang without harm."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from fusetune.core.errors import FusetuneError, summarize
from fusetune.system.scratch import remove_abandoned

T = TypeVar("T")

_START_SECONDS = 180
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

# multiprocessing would run the user's main script again in each child. Hiding torch from tvm_ffi,
# which would import it, saves each worker seconds and hundreds of megabytes.
_BOOTSTRAP = """
import sys
sys.modules["torch"] = None
sys.path[:] = sys.argv[3:]
import fusetune.measure.jobs  # So that no job's time-out pays for it.
from fusetune.measure.worker import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""

# No thread of an idle worker may spin for long while another is timing.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TVM_THREAD_POOL_SPIN_COUNT": "20000",
}


class JobError(Exception):
    """A job did not return. `kind` is `crash`, `timeout`, the job's own, or else `error`."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Worker:
    """Runs one job at a time. After a crash or a time-out, the next job gets a new process.

    To its jobs, this process's GPU number `gpu` is the first.
    """

    def __init__(self, gpu: int = 0) -> None:
        self._closed = False
        self._environment = os.environ | _ENVIRONMENT
        if gpu:
            visible = os.environ.get(_VISIBLE_GPUS)
            self._environment[_VISIBLE_GPUS] = visible.split(",")[gpu] if visible else str(gpu)
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        with theirs:
            arguments = theirs.fileno(), os.getpid(), *sys.path
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=self._environment,
                # Ctrl-C is for the parent, which then stops its workers.
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._ready = False

    def wait_until_ready(self) -> None:
        if self._ready:
            return
        try:
            self._ready = self._connection.poll(_START_SECONDS) and self._connection.recv()
        except (EOFError, OSError):
            self._ready = False
        if not self._ready:
            self._output.seek(0)
            last_words = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise FusetuneError(f"a worker process did not start: {last_words or 'no answer'}")

    def call(self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, or raise JobError. All of them must be picklable."""
        self.wait_until_ready()
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout):
                self.restart()
                raise JobError("timeout", f"it did not finish in {timeout:g} s")
            succeeded, value = self._connection.recv()
        except (EOFError, OSError) as error:
            status = self.restart()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise JobError("crash", f"the worker died ({cause})") from error
        if not succeeded:
            raise JobError(*value)
        result: T = value
        return result

    def restart(self) -> int:
        """Replace the process, and return the old one's exit status."""
        status = self._stop()
        if not self._closed:
            self._start()
        return status

    def _stop(self) -> int:
        self._process.kill()
        status = self._process.wait()
        self._connection.close()
        self._output.close()
        return status

    def interrupt(self) -> None:
        """From any thread: make the current job and all later ones fail."""
        self._closed = True
        self._process.kill()

    def close(self) -> None:
        self._closed = True
        self._stop()


def serve(descriptor: int, parent: int) -> None:
    """The child's main loop."""
    watcher = threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True)
    watcher.start()
    connection = Connection(descriptor)
    with suppress(EOFError, OSError):
        connection.send(True)
        while True:
            _answer(connection.recv_bytes(), connection.send)
    # If the parent was killed, the watcher is about to clear up after it.
    watcher.join(3)


def _answer(request: bytes, send: Callable[[tuple[bool, Any]], None]) -> None:
    """An error is sent while it still holds the job's tensors: after a fault on a GPU, freeing
    them ends the process."""
    try:
        function, args = pickle.loads(request)
        send((True, function(*args)))
    except JobError as error:
        send((False, (error.kind, str(error))))
    except Exception as error:
        send((False, ("error", summarize(error))))


def _exit_with_parent(parent: int) -> None:
    """A worker inside an endless kernel would never notice that its connection has closed."""
    while os.getppid() == parent:
        time.sleep(1)
    remove_abandoned()
    os._exit(1)
