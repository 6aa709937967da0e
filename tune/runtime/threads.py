"""TVM's thread pool, of which each calling thread has its own."""

import os
import threading
import warnings
from functools import lru_cache

from fusetune.runtime.library import runtime_function, tvm_runtime
from fusetune.system.environment import default_variable
from fusetune.system.host import usable_cpus

_SHARE_ALL_CORES = -3
# These two of tvm::runtime::threading are exported, but have no global function.
_SET_MAX_CONCURRENCY = "_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"
_RESET_THREAD_POOL = "_ZN3tvm7runtime9threading15ResetThreadPoolEv"


class _State(threading.local):
    count = 0
    has_pool = False


_state = _State()


def use_threads(count: int) -> None:
    """Make the calling thread's kernels run on `count` threads, or on all that can run at once.

    Workers spin while they wait, so any beyond those would only hold up the rest.
    """
    if _state.count != count:
        # If this is interrupted, the next call must not trust the old count.
        _state.count = 0
        cpus = _usable(frozenset(os.sched_getaffinity(0)))
        _configure(min(count, len(cpus)), cpus)
        _state.count = count


@lru_cache
def _usable(allowed: frozenset[int]) -> list[str]:
    """The quota is too slow to read whenever two modules take turns."""
    return [str(cpu) for cpu in sorted(allowed)[: usable_cpus()]]


def _configure(count: int, cpus: list[str]) -> None:
    if count == 1:
        # Kernels then pass the pool by, so that none is started.
        tvm_runtime()[_SET_MAX_CONCURRENCY](1)
        return
    # Left alone, TVM pins threads to CPUs of its own choice, whatever the process is allowed.
    with default_variable("TVM_BIND_THREADS", "0"):
        # A pool takes its size from the first list of CPUs that it sees, and never grows.
        runtime_function("runtime.config_threadpool")(_SHARE_ALL_CORES, count, cpus)
    _state.has_pool = True
    if (actual := runtime_function("runtime.NumThreads")()) < count:
        warnings.warn(
            f"running on {actual} thread(s), not {count}: TVM's pool for this thread was already "
            "started with fewer; set TVM_NUM_THREADS before TVM first runs anything",
            stacklevel=3,
        )


def restart_pool() -> None:
    """Replace the workers of the calling thread's pool, if it has one."""
    if _state.has_pool:
        with default_variable("TVM_BIND_THREADS", "0"):
            tvm_runtime()[_RESET_THREAD_POOL]()
        _state.count = 0
