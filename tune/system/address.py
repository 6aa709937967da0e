"""Where a TVM RPC tracker is, and which of its devices are meant."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fusetune.core.errors import UsageError


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: str

    @staticmethod
    def parse(text: str) -> Address:
        parts = re.fullmatch(r"\[?([^\s/\[\]]+)\]?:([0-9]{1,5})/([\w.-]+)", str(text))
        if not parts or not 0 < int(parts[2]) < 2**16:
            raise UsageError(f"--rpc {text!r}: write HOST:PORT/KEY, as in 127.0.0.1:9190/lab")
        return Address(parts[1], int(parts[2]), parts[3])

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.key}"
