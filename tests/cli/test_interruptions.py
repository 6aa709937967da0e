"""Searches that are stopped, or that lose a device, as real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import onnx
import psutil
import pytest
from networks import assert_close, onnx_model, randn
from onnx.helper import make_node

import fusetune
from fusetune.cli.main import main
from fusetune.records.log import read_logs

LOG, TEMPORARY = Path("log.jsonl"), Path("temporary")
# Python 3.14 starts processes so by default.
BY_FORKSERVER = """
import multiprocessing, runpy
multiprocessing.set_start_method("forkserver")
runpy.run_module("fusetune", run_name="__main__")
"""


@pytest.fixture
def start(monkeypatch):
    """Start commands, each in a group of its own, and end what is left of them."""
    # So small and ragged a product stays far from the limit at which a search ends.
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    onnx.save(onnx_model(nodes, {"x": [41, 7]}, ["y"], {"w": randn(7, 35)}), "net.onnx")
    processes = []
    TEMPORARY.mkdir()
    monkeypatch.setenv("TMPDIR", str(TEMPORARY.absolute()))

    def started(arguments, program=("-m", "fusetune")):
        command = [sys.executable, *program, *arguments.split()]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
        return processes[-1]

    # A shell's background job ignores Ctrl-C, and so would its children.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield started
    signal.signal(signal.SIGINT, handler)
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def trials():
    return [str(each.knobs) for each in read_logs([LOG]) if not each.outcome.confirmed]


def wait_for_trials(process, count):
    while not LOG.exists() or LOG.read_bytes().count(b"\n") < count:
        assert process.poll() is None
        time.sleep(0.02)


def test_a_killed_search_leaves_no_worker_and_resumes_until_ctrl_c_builds_the_best(start):
    killed = start(f"tune net.onnx --log {LOG} --budget 10m")
    wait_for_trials(killed, 3)
    workers = psutil.Process(killed.pid).children()
    assert any(TEMPORARY.iterdir())
    killed.kill()
    alive = psutil.wait_procs(workers, timeout=5)[1]
    assert workers and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)

    before = len(trials())
    resumed = start(f"tune net.onnx --log {LOG} --budget 10m --json")
    wait_for_trials(resumed, before + 3)
    resumed.send_signal(signal.SIGINT)
    summary = json.loads(resumed.communicate()[0])
    assert (resumed.returncode, summary["kernels"][0]["origin"]) == (130, "measured")
    assert len(set(trials())) == len(trials()) >= before + 3
    assert not [each for each in TEMPORARY.iterdir() if "fusetune" in each.name]
    assert_close(fusetune.load("net.so")(randn(41, 7)), randn(41, 7) @ randn(7, 35))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_search_on_two_servers_outlives_one_of_them(start):
    port = free_port()
    address = f"127.0.0.1:{port}/lab"
    assert b"127.0.0.1" in start(f"serve --tracker --port {port}").stdout.readline()
    servers = [start(f"serve --rpc {address} --port {free_port()}")]
    servers.append(start(f"serve --rpc {address} --port {free_port()}", ("-c", BY_FORKSERVER)))
    assert all(b"127.0.0.1" in each.stdout.readline() for each in servers)

    search = start(f"tune net.onnx --rpc {address} --threads 1 --log {LOG} --trials 15 --json")
    wait_for_trials(search, 3)
    os.killpg(servers[0].pid, signal.SIGKILL)
    summary = json.loads(search.communicate()[0])
    assert (summary["trials"], summary["verified"], len(set(trials()))) == (15, True, 15)
    assert "was lost" in summary["notes"][0]
    assert {each.device.model for each in read_logs([LOG])} == {summary["device"]["model"]}


def test_a_missing_tracker_is_named(capsys):
    assert main(["tune", "mlp", "--rpc", f"127.0.0.1:{free_port()}/lab"]) == 1
    assert "fusetune serve --tracker" in capsys.readouterr().err
