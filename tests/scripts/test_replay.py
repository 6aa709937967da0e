import gzip
import itertools
import json
import runpy
import sys
from pathlib import Path

import numpy as np

SCRIPT = Path(__file__).parents[2] / "scripts" / "study.py"


def write_space(name, scale):
    lines = ["a,b,c,time_ms"]
    for a, b, c in itertools.product(2 ** np.arange(8), 2 ** np.arange(8), range(12)):
        time = scale * (1 + abs(np.log2(a / 8)) + abs(np.log2(a * b / 256)) + abs(c - 7) / 3)
        lines.append(f"{a},{b},{c},{'' if a * b > 2048 else time}")
    Path(name).write_bytes(gzip.compress("\n".join(lines).encode()))


def test_the_search_beats_random_search_and_a_prior_helps(monkeypatch, capsys):
    def replay(arguments):
        monkeypatch.setattr(
            sys, "argv", ["study.py", *f"replay --seeds=4 --json {arguments}".split()]
        )
        runpy.run_path(SCRIPT, run_name="__main__")
        return json.loads(capsys.readouterr().out)

    write_space("here.csv.gz", 1)
    write_space("there.csv.gz", 30)
    result = replay("here.csv.gz --trials 40")
    assert result["fraction_of_best"] > 0.9 > result["random_fraction_of_best"]
    assert replay("here.csv.gz --trials 3 --prior there.csv.gz")["fraction_of_best"] > 0.9
