"""Runs a module's file as it will be deployed: in a new process that has only the runtime.

The process that built it has TVM's compiler loaded, and with it functions that a deployment lacks.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError, summarize
from fusetune.runtime.module import Module, load

# tvm_ffi imports these three if it can, which takes seconds. A module of bfloat16 needs the last.
_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[1:]
sys.modules.update(torch=None, cuda=None, ml_dtypes=None)
import tvm_ffi
from fusetune.measure.fresh_process import answer
del sys.modules["ml_dtypes"]
answer()
"""
_ENVIRONMENT = {"TVM_USE_RUNTIME_LIB": "1", "OPENBLAS_NUM_THREADS": "1"}

Arrays = Mapping[str, Array]


def run_in_fresh_process(module: Module, place: str, calls: Sequence[Arrays]) -> list[Arrays]:
    """Return the outputs for each of the inputs in `calls`. `place` is the device for `load`."""
    # These are the very bytes that `save` copies.
    descriptor = module._file.fileno()
    options = {"threads": module.threads, "device": place}
    finished = subprocess.run(
        [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
        input=pickle.dumps((f"/proc/self/fd/{descriptor}", options, calls)),
        capture_output=True,
        pass_fds=[descriptor],
        env=os.environ | _ENVIRONMENT,
    )
    if (status := finished.returncode) < 0:
        answered: Any = _failure(f"it crashed ({signal.strsignal(-status)})")
    elif status:
        answered = _failure(finished.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    else:
        answered = pickle.loads(finished.stdout)
    if isinstance(answered, FusetuneError):
        raise answered
    return list(answered)


def _failure(cause: str) -> FusetuneError:
    return FusetuneError(
        f"the module does not run in a new process that has only the runtime: {cause}. No module "
        "was written; please report it"
    )


def answer() -> None:
    """The new process's side. Whatever else it prints must stay out of the answer."""
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)
        path, options, calls = pickle.load(sys.stdin.buffer)
        try:
            result: object = list(map(load(path, **options).run, calls))
        except FusetuneError as error:
            result = FusetuneError(str(error))
        except Exception as error:
            result = _failure(summarize(error))
        pickle.dump(result, pipe)
