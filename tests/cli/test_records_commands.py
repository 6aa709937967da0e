import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
from sample_records import DEVICE, record, timed

from fusetune.cli.main import main
from fusetune.records.log import append_records, read_logs
from fusetune.records.record import Failure


def run(command):
    return main(command.split())


def test_merging_is_idempotent_and_in_any_order_and_keeps_what_it_does_not_know():
    append_records(Path("a.jsonl"), [timed(256, 0.5), shared := timed(2, 0.25)])
    append_records(Path("b.jsonl.gz"), [shared, record(3, Failure("wrong"))])
    extended, newer = shared.to_json() | {"note": {"by": "é"}}, {"format": 7, "new": [1]}
    Path("c.jsonl").write_text(f"{json.dumps(extended)}\n{json.dumps(newer)}\n")
    assert run("records merge a.jsonl b.jsonl.gz c.jsonl -o one.jsonl") == 0
    assert run("records merge c.jsonl b.jsonl.gz -o two.jsonl.gz") == 0
    assert run("records merge a.jsonl two.jsonl.gz one.jsonl -o two.jsonl.gz") == 0
    merged = Path("one.jsonl").read_bytes()
    assert merged == gzip.decompress(Path("two.jsonl.gz").read_bytes())
    lines = list(map(json.loads, merged.splitlines()))
    assert len(lines) == 5 and newer in lines and json.loads(json.dumps(extended)) in lines


def test_best_keeps_the_winner_and_the_warning_about_a_wrong_schedule():
    records = [timed(1, 0.1), record(1, Failure("wrong")), timed(2, 0.5), timed(3, 0.9)]
    append_records(Path("a.jsonl"), records)
    assert run("records best a.jsonl -o a.jsonl") == 0
    assert sorted(read_logs([Path("a.jsonl")]), key=lambda r: r.knobs["span"]) == records[1:3]


def test_check_names_each_bad_line_and_invalid_knobs(capsys):
    append_records(Path("a.jsonl"), [timed(256, 0.5)])
    assert run("records check a.jsonl") == 0
    append_records(Path("a.jsonl"), [timed(7, 0.5)])
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() + "=======\n")
    assert run("records check a.jsonl") == 1
    error = capsys.readouterr().err
    assert "a.jsonl:2: its knobs are not valid" in error and "a.jsonl:3: it is a git" in error


def test_a_logs_text_stays_text(capsys):
    device = replace(DEVICE, model="<script>$\\x{$\x1b[2J")
    append_records(Path("a.jsonl"), [replace(timed(2, s), device=device) for s in (0.5, 0.25)])
    assert run("records show a.jsonl") == run("report a.jsonl -o page.html") == 0
    shown, page = capsys.readouterr().out, Path("page.html").read_text()
    assert "250.0000" in shown and "\x1b" not in shown
    assert "250.0000" in page and "&lt;script&gt;" in page and "<script" not in page


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[0,[[[["GetBlock",[],["root"],["b0"]]],[]],[0.001],{"kind":"llvm"},[]]]', "MetaSchedule"),
        ('{"input":["llvm"],"config":{},"result":[[0.1],0,1,2],"version":0.2}', "AutoTVM"),
        ("my notes", "not a record log"),
    ],
)
def test_another_kind_of_file_is_named_and_not_replaced(capsys, text, message):
    append_records(Path("a.jsonl"), [timed(2, 0.5)])
    Path("other.json").write_text(text)
    assert run("records merge a.jsonl -o other.json") == 1
    assert message in capsys.readouterr().err and Path("other.json").read_text() == text


@pytest.mark.parametrize("action", ["merge", "best"])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_rewritten_log_keeps_its_permissions(action, mode):
    for name in ("a.jsonl", "ours.jsonl"):
        append_records(Path(name), [timed(len(name), 0.5)])
    Path("ours.jsonl").chmod(mode)
    assert run(f"records {action} a.jsonl -o ours.jsonl") == 0
    assert Path("ours.jsonl").stat().st_mode & 0o777 == mode


def test_a_merge_that_fails_leaves_no_new_log():
    assert run("records merge missing.jsonl -o new.jsonl") == 1
    assert run("records merge new.jsonl -o new.jsonl") == 1
    assert not list(Path().iterdir())
