"""Tidies up after one of TVM's importers has failed."""

from contextlib import suppress
from typing import Any

import tvm


def abandon(builder: Any) -> None:
    """Close a BlockBuilder's open blocks, of which it would complain on stderr when collected."""
    with suppress(tvm.error.InternalError):
        while True:
            builder._end_block()
