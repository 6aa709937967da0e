"""Progress on stderr: a line for each stage, and a bar for the search."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from tqdm import tqdm

if TYPE_CHECKING:
    from fusetune.search.tuner import Progress

Report = Callable[["Progress"], None]

_SILENT_SECONDS = 7.0


class Reporter:
    def __init__(self, enabled: bool) -> None:
        self._enabled, self._is_searching, self._stream = enabled, False, sys.stderr
        self._stage, self._since, self._last_line = "starting", time.monotonic(), time.monotonic()

    def stage(self, text: str) -> None:
        self._stage, self._since = text, time.monotonic()
        self._say(text)

    def _say(self, text: str) -> None:
        self._last_line = time.monotonic()
        if self._enabled:
            print(text, file=self._stream, flush=True)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile, say so if a stage goes on for long in silence."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(_SILENT_SECONDS / 8):
                # Each reminder waits as long as the stage had lasted at the one before.
                patience = max(_SILENT_SECONDS, self._last_line - self._since)
                if not self._is_searching and time.monotonic() - self._last_line > patience:
                    self._say(f"  still {self._stage} ({time.monotonic() - self._since:.0f} s)")

        watcher = threading.Thread(target=watch, daemon=True)
        if self._enabled:
            watcher.start()
        try:
            yield
        finally:
            is_over.set()

    @contextmanager
    def search(self) -> Iterator[Report]:
        self._is_searching, has_bar = True, self._enabled and sys.stderr.isatty()
        try:
            with _bar() if has_bar else nullcontext(self._lines()) as report:
                yield report
        finally:
            self._is_searching = False

    def _lines(self) -> Report:
        """A file would keep each redrawing of a bar, so it gets a line for each quarter."""
        quarters = 0

        def report(progress: Progress) -> None:
            nonlocal quarters
            if (reached := min(int(4 * progress.spent), 4)) > quarters:
                quarters = reached
                self._say(f"{25 * quarters:3}%: {_status(progress)}")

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
