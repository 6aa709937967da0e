"""Progress on stderr: a line for each stage, and a bar for the search."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tqdm import tqdm

if TYPE_CHECKING:
    from fusetune.search.tuner import Progress


class Reporter:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def stage(self, text: str) -> None:
        if self._enabled:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def search(self) -> Iterator[Callable[[Progress], None]]:
        with tqdm(
            total=1.0,
            disable=not self._enabled,
            bar_format="{percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            # A log file keeps every redrawing.
            mininterval=0.2 if sys.stderr.isatty() else 15,
            maxinterval=60,
            miniters=0,
            smoothing=0,
        ) as bar:

            def report(progress: Progress) -> None:
                status = f"{progress.trials} trials, {1e3 * progress.latency:.3g} ms so far"
                bar.set_postfix_str(status, refresh=False)
                bar.update(max(0.0, min(progress.spent, 0.999) - bar.n))

            yield report
            bar.n = 1.0
