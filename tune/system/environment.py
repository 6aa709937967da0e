"""Settings that TVM takes only from environment variables."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Set a variable for a while, unless the user has."""
    with _lock:
        chosen_by_user = name in os.environ
        os.environ.setdefault(name, value)
        try:
            yield
        finally:
            if not chosen_by_user:
                del os.environ[name]
