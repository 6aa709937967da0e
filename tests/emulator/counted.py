"""What the emulator counts of each launch."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
from cuda_streams import traced


class Counts(NamedTuple):
    """Sectors of 32 bytes that blocks `read` and that warps have `written`; `passes` through shared
    memory, of which `conflicts` were only for a busy bank; and the `most_loads` of any thread.
    """

    read: int
    written: int
    passes: int
    conflicts: int
    most_loads: int


@contextmanager
def counted():
    """Give a list that is filled at the end. Only the code that is loaded inside counts."""
    launches = []
    with traced() as lines, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMULATOR_COUNTS", "1")
        yield launches
    own = (line.split()[1:] for line in lines.elements() if line.startswith("counts"))
    launches += [Counts(*map(int, each)) for each in own]
