"""Runs a module's file as it will be deployed: in a new process that has only the runtime.

The process that built it has TVM's compiler loaded, and with it functions that a deployment lacks.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fusetune.core.arrays import Array
from fusetune.core.entries import IDS
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.margins import with_margins
from fusetune.runtime.module import Instance
from fusetune.runtime.module_file import load
from fusetune.runtime.rehearsal import Rehearsal
from fusetune.runtime.watch import Argument, watch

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


@dataclass(frozen=True)
class Call:
    """It `goes_on` from the state that the call before it left, or else starts afresh.

    A step's `rows` number the earlier calls whose starting states it takes. It leaves its last one.
    """

    inputs: Mapping[str, Array]
    watched: Collection[Argument] = ()
    goes_on: bool = False
    rows: Sequence[int] = ()

    def lent(self) -> dict[str, Array]:
        return {name: with_margins(each) for name, each in self.inputs.items()}


Answer = tuple[Mapping[str, Array], Mapping[Argument, Array]]
"""The outputs, and the buffers that were watched."""


def run_here(path: Path | str, options: Mapping[str, Any], calls: Sequence[Call]) -> list[Answer]:
    """The outputs come from plain calls, before any is watched. `options` are those of `load`."""
    rehearsal, outputs, before = Rehearsal(load(path, **options)), [], dict[int, Instance]()
    module, stepped = rehearsal.instance, {number for call in calls for number in call.rows}
    module._runnable().read_margins()
    for number, call in enumerate(calls):
        if call.rows:
            *others, module = (before[each].fork() for each in call.rows)
            outputs.append({"logits": module.step([*others, module], call.inputs[IDS])})
            continue
        run = (
            partial(module.run, call.lent()) if call.goes_on else rehearsal.first_call(call.lent())
        )
        if number in stepped:
            before[number] = module.fork()
        outputs.append(run())
    buffers = [watch(module, each.lent(), each.watched) if each.watched else {} for each in calls]
    return list(zip(outputs, buffers, strict=True))


def run_in_fresh_process(
    path: Path, options: Mapping[str, Any], calls: Sequence[Call], seconds: float
) -> list[Answer]:
    """Like `run_here`, but within a time limit, and safe from a crash."""
    try:
        finished = subprocess.run(
            [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
            input=pickle.dumps((str(path), options, calls)),
            capture_output=True,
            env=os.environ | _ENVIRONMENT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise FusetuneError(
            f"the module did not finish in {seconds:g} s, and was stopped. No module was written; "
            "if it is only slow, raise --verify-timeout, and else please report it"
        ) from None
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
            result: object = run_here(path, options, calls)
        except FusetuneError as error:
            result = FusetuneError(str(error))
        except Exception as error:
            result = _failure(summarize(error))
        pickle.dump(result, pipe)
