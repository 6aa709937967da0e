"""How long a search may run."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from fusetune.core.errors import UsageError

DEFAULT_SECONDS = 120
_NUMBER = r"(\d+(?:\.\d+)?) *"
_DURATION = re.compile(f"(?:{_NUMBER}h *)?(?:{_NUMBER}m(?:in)? *)?(?:{_NUMBER}s?)?")


@dataclass(frozen=True)
class Budget:
    """The search ends at whichever limit comes first. An absent one is infinite."""

    seconds: float
    trials: float

    @staticmethod
    def parse(budget: str | float | None, trials: int | None) -> Budget:
        """`budget` is seconds, or text such as `90s`, `3m` or `1h30m`."""
        if trials is not None and (type(trials) is not int or trials < 0):
            raise UsageError(f"trials must be a whole number of at least 0, not {trials!r}")
        if budget is None:
            seconds = DEFAULT_SECONDS if trials is None else math.inf
        else:
            seconds = _seconds(str(budget).strip().lower())
        return Budget(seconds, math.inf if trials is None else trials)


def _seconds(text: str) -> float:
    match = _DURATION.fullmatch(text)
    if not text or not match:
        raise UsageError(f"cannot read the budget {text!r}; write it as 90s, 3m or 1h30m")
    hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return 3600 * hours + 60 * minutes + seconds
