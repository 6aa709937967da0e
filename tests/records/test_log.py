import itertools
import json
import resource
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from sample_records import DEVICE, WORKLOAD, record, timed

import fusetune.records.merge
from fusetune import FusetuneError
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.core.families import Rows, Unknown
from fusetune.core.workload import Step, Workload
from fusetune.records.index import RecordIndex, rank
from fusetune.records.log import append_records, check_appendable, read_logs
from fusetune.records.merge import merge
from fusetune.records.record import Failure


def spans(records):
    outcomes = RecordIndex(records).outcomes(WORKLOAD, DEVICE, {"cpu.elementwise": 1})
    return [dict(standing.key[1])["span"] for standing in rank(outcomes)]


def test_records_survive_a_round_trip_through_a_folder(tmp_path):
    records = [timed(1, 0.5), record(2, Failure("crash"))]
    append_records(tmp_path / "team" / "a.jsonl", records)
    assert list(read_logs([tmp_path / "team"])) == records


def test_a_damaged_log_loses_no_good_record_and_can_be_appended_to(tmp_path):
    log, first, second = tmp_path / "log.jsonl", timed(1, 0.5), timed(2, 0.25)
    line = json.dumps(first.to_json()).encode()
    newer = json.dumps(first.to_json() | {"format": 2}).encode()
    log.write_bytes(b"\xef\xbb\xbf" + line + b"\r\n\r\n" + newer + b"\n[]\n" + line[:40])
    append_records(log, [second])
    with pytest.warns(UserWarning, match=r"(?s)log.jsonl:3: .*upgrade.*jsonl:4: .*jsonl:5: "):
        assert read_logs([log]) == [first, second]


def test_another_kind_of_file_is_not_appended_to(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(FusetuneError, match="is not a record log"):
        check_appendable(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def test_a_confirmed_time_beats_a_lucky_one_in_any_order():
    records = [timed(1, 1.0), timed(1, 1.3, True), timed(2, 1.1, True), timed(3, 1.05)]
    assert {tuple(spans(each)) for each in itertools.permutations(records)} == {(2, 3, 1)}


def test_a_schedule_that_was_ever_wrong_is_never_used():
    assert spans([timed(1, 0.1), record(1, Failure("wrong")), timed(2, 0.9)]) == [2]


@pytest.mark.parametrize(
    "change",
    [
        {"device": replace(DEVICE, threads=1)},
        {"device": replace(DEVICE, model="Another")},
        {"revision": 2},
        {"workload": replace(WORKLOAD, epilogue=())},
    ],
)
def test_a_record_of_anything_else_is_not_a_measurement(change):
    assert spans([replace(timed(1, 0.1), **change), timed(2, 0.9)]) == [2]


def test_records_need_no_tvm():
    code = "import sys, fusetune.records.log, fusetune.records.index; print('tvm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_groups_prologues_and_gpus_survive_a_log(tmp_path):
    rows = replace(
        WORKLOAD, family=Rows("softmax", (0,)), prologue=(Step("multiply", ("y", "0.5")),)
    )
    gpu = GPU_ARCHITECTURES["sm_86"]
    written = replace(timed(1, 1e-5), workload=Workload.group([WORKLOAD, rows]), device=gpu)
    append_records(tmp_path / "log.jsonl", [written])
    (read,) = read_logs([tmp_path / "log.jsonl"])
    assert read == written and vars(read.device) == vars(gpu)
    assert read.workload.parts[1].prologue == rows.prologue


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.gz"])
def test_a_tear_at_any_byte_loses_only_that_record(name):
    log, records = Path(name), [timed(span, 0.5) for span in range(3)]
    append_records(log, records[:1])
    start = log.stat().st_size
    append_records(log, records[1:2])
    whole = log.read_bytes()
    for end in range(start + 1, len(whole) - 12, 7):
        log.write_bytes(whole[:end])
        append_records(log, records[2:])
        with pytest.warns(UserWarning, match=name):
            assert read_logs([log]) == records[::2]


def test_logs_that_were_joined_in_git_or_by_cat_lose_nothing():
    records = [timed(span, 0.5) for span in range(3)]
    a, b, c = (json.dumps(each.to_json()) for each in records)
    text = f"<<<<<<< HEAD\n{a}\ufeff{b}\n=======\n{c}\n>>>>>>> theirs\n"
    for encoding in ("utf-8", "utf-16"):
        Path("log.jsonl").write_text(text, encoding)
        with pytest.warns(UserWarning, match="log.jsonl:1: it is a git conflict marker"):
            assert read_logs([Path("log.jsonl")]) == records


def test_two_writers_and_a_merge_at_once_lose_nothing():
    code = (
        "import sys; from pathlib import Path; sys.path.insert(0, sys.argv[1])\n"
        "from sample_records import timed; from fusetune.records.log import append_records\n"
        "for n in range(300): append_records(Path('log.jsonl'), [timed(n, float(sys.argv[2]))])"
    )
    (log := Path("log.jsonl")).touch()
    writers = [
        subprocess.Popen([sys.executable, "-c", code, Path(__file__).parents[1], s]) for s in "12"
    ]
    while any(each.poll() is None for each in writers):
        merge([log], log)
        time.sleep(0.05)
    assert len({(r.knobs["span"], r.outcome) for r in read_logs([log])}) == 600


def test_a_search_that_starts_a_log_during_a_merge_into_it_loses_nothing(monkeypatch):
    append_records(Path("a.jsonl"), [timed(1, 0.5)])
    search = threading.Thread(target=append_records, args=(Path("new.jsonl"), [timed(2, 0.5)]))
    write = fusetune.records.merge._write

    def late_write(*args):
        search.start()
        search.join(0.3)
        write(*args)

    monkeypatch.setattr(fusetune.records.merge, "_write", late_write)
    merge([Path("a.jsonl")], Path("new.jsonl"))
    search.join()
    assert [each.knobs["span"] for each in read_logs([Path("new.jsonl")])] == [1, 2]


def test_a_full_disk_is_an_error_that_leaves_the_log_whole():
    append_records(log := Path("log.jsonl"), [timed(1, 0.5)])
    before, limits = log.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 40, limits[1]))
    try:
        with pytest.raises(FusetuneError, match=r"cannot append to the record log log\.jsonl"):
            append_records(log, [timed(2, 0.5)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert log.read_bytes() == before


@pytest.mark.parametrize(
    ("family", "params"),
    [
        ("scan", {"axis": [1]}),
        ("matmul", {"precision": "fp8"}),
        ("matmul", {"precision": "fp32"}),
        ("attention", {"causal": None}),
        ("attention", {"not_yet_invented": 4}),
        ("conv", {}),
    ],
)
def test_a_workload_of_a_later_release_keeps_its_key(family, params):
    stored = json.loads(WORKLOAD.key) | {"family": family, "params": params}
    workload = Workload.from_json(stored)
    assert isinstance(workload.family, Unknown) and json.loads(workload.key) == stored
