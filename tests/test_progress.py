import sys
import time

import pytest

from fusetune.pipeline.progress import Reporter
from fusetune.search.tuner import Progress


def search(reporter):
    with reporter.search() as report:
        for trials, spent in enumerate([0.01, 0.27, 0.3, 0.57, 1.3], 1):
            report(Progress(spent, trials, 0.004))


def test_a_file_gets_plain_lines(capsys):
    search(Reporter(True))
    assert capsys.readouterr().err.split("\n") == [
        " 25%: trial 2, 4 ms so far",
        " 50%: trial 4, 4 ms so far",
        "100%: trial 5, 4 ms so far",
        "",
    ]


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    search(Reporter(True))
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("100%|")
    assert "trial 5, 4 ms so far" in last


@pytest.mark.parametrize("is_terminal", [False, True])
def test_nothing_is_printed_unless_asked(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    search(Reporter(False))
    assert capsys.readouterr() == ("", "")


def test_a_long_stage_is_not_silent(capsys, monkeypatch):
    monkeypatch.setattr("fusetune.pipeline.progress._SILENT_SECONDS", 0.01)
    reporter, said = Reporter(True), ""
    with reporter.watching():
        reporter.stage("linking")
        for _ in range(1000):
            if "still linking (" in (said := said + capsys.readouterr().err):
                break
            time.sleep(0.01)
    assert said.startswith("linking\n  still linking (")
