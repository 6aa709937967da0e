"""Progress on stderr: a line for each stage, and a bar for the search."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from tqdm import tqdm

if TYPE_CHECKING:
    from fusetune.search.tuner import Progress

Report = Callable[["Progress"], None]


class Reporter:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def stage(self, text: str) -> None:
        if self._enabled:
            print(text, file=sys.stderr, flush=True)

    def search(self) -> AbstractContextManager[Report]:
        return _bar() if self._enabled and sys.stderr.isatty() else nullcontext(self._lines())

    def _lines(self) -> Report:
        """A file would keep each redrawing of a bar, so it gets a line for each tenth."""
        tenths = 0

        def report(progress: Progress) -> None:
            nonlocal tenths
            if (reached := min(int(10 * progress.spent), 10)) > tenths:
                tenths = reached
                self.stage(f"{10 * tenths:3}%: {_status(progress)}")

        return report


@contextmanager
def _bar() -> Iterator[Report]:
    with tqdm(
        total=1.0,
        bar_format="{percentage:3.0f}%|{bar}| {remaining} left{postfix}",
        mininterval=0.2,
        miniters=0,
        smoothing=0,
    ) as bar:

        def report(progress: Progress) -> None:
            bar.set_postfix_str(_status(progress), refresh=False)
            bar.update(max(0.0, min(progress.spent, 0.999) - bar.n))

        yield report
        bar.n = 1.0


def _status(progress: Progress) -> str:
    return f"trial {progress.trials}, {1e3 * progress.latency:.3g} ms so far"
