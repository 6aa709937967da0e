"""Runs every fenced block of the docs. A new one is found here, and runs with no further change.

The files that a block names are small stand-ins, and its searches are cut to one trial.
"""

import argparse
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import tvm
from cuda_streams import Stream, is_emulated, upload
from networks import assert_close, onnx_model, randn
from onnx.helper import make_node
from quantized_models import quantized, typed
from torch import nn

import fusetune
from fusetune.cli.main import main, make_parser
from fusetune.frontends import builtin
from fusetune.system import driver

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)(```+|~~~+)(.*?)\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)

INSTALLS = r"python3 -m venv |\. \.venv/|pip install (?!--target )"
WHOLE_SUITE = r"(python -m pytest (-n 2|-m gpu)|\.ci/run)$"
WHOLE_BENCHMARKS = (
    r"python scripts/(bench\.py (--target cuda|--families)|study\.py (decoding|encoder_))"
)
HAS_ITS_OWN_TEST = r"python scripts/study\.py gpu_check"
NOT_RUN = (INSTALLS, WHOLE_SUITE, WHOLE_BENCHMARKS, HAS_ITS_OWN_TEST)

MARKS = {
    r"hf:|pip install --target": [pytest.mark.download],
    r"fusetune tune .*--precision fp16": [pytest.mark.gpu, pytest.mark.slow],
    r"python (scripts|tests)/|-m pytest|fusetune serve|cuda:NVIDIA|import .*transformers": [
        pytest.mark.slow
    ],
    r"cpu:neon|--runtime arm": [
        pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="no cross linker")
    ],
}

EDITS = {
    r"^(fusetune tune|.*scripts/tune\.py) .*": r"\g<0> --trials 1",
    r"(?<=bench\.py )MODEL(?= --dim)": "sequences.onnx --requests 6 --threads 1",
    r"(?<=bench\.py )MODEL": "model.onnx",
    r"(?<=quantize_onnx\.py )resnet50": "model.onnx",
    r"^python scripts/bench\.py .*": r"\g<0> --budget 1s --rounds 1",
    r"--threads N": "--threads 1",
    r"compare main --keep ~/": "compare HEAD HEAD --only attentions-cpu-unfused --keep ",
    r"--shapes 25 --schedules 8": "--shapes 1 --schedules 1 -k 'match_float64 and cuda.pool'",
    r"--schedules 5": "--schedules 1",
    r"-m pytest": r"\g<0> -p no:cacheprovider --basetemp=runs",
    # The page's own template is not installed.
    r"cpu\.flat": "cpu.program",
    r"\b\d+\.\d+\.\d+\.\d+\b(?!\.)": "127.0.0.1",
    r"serve --tracker": r"\g<0> --port 9190",
}
"""What is changed in a command before it runs."""


def fenced(page):
    for _, _, language, text in FENCED.findall(page.read_text()):
        yield language, textwrap.dedent(text)


def blocks(language, marks=MARKS):
    """A block that two pages share runs once."""
    found = {}
    for page in PAGES:
        for number, text in enumerate((t for own, t in fenced(page) if own == language), 1):
            own = [m for pattern, each in marks.items() if re.search(pattern, text) for m in each]
            found.setdefault(text, pytest.param(text, id=f"{page.stem}-{number}", marks=own))
    return list(found.values())


def commands(block):
    lines = re.split(r"\n| && ", block.replace("\\\n", "").strip())
    return [re.sub(r" +# .*", "", line) for line in lines]


def edited(command):
    for pattern, replacement in EDITS.items():
        command = re.sub(pattern, replacement, command)
    return re.sub(r"(?<= )(scripts|tests)/", lambda m: shlex.quote(str(ROOT / m[1])) + "/", command)


def is_run(command):
    return not re.match("|".join(NOT_RUN), command)


SHELL_BLOCKS = blocks("sh")
COMMANDS = [command for each in SHELL_BLOCKS for command in commands(*each.values)]


def layer(shape=(4, 16)):
    node = make_node("MatMul", ["x", "w"], ["y"])
    return typed(onnx_model([node], {"x": list(shape)}, ["y"], {"w": randn(16, 8)}))


def write_log(path, **device):
    """Give a stored log's records of that kind to another device."""
    lines = (ROOT / "tests/released/records-1.jsonl").read_text().splitlines()
    records = [each for each in map(json.loads, lines) if each["device"]["kind"] == device["kind"]]
    assert records
    path.write_text(
        "".join(json.dumps(r | {"device": r["device"] | device}) + "\n" for r in records)
    )


def write_relay(path):
    x, w = "%x: Tensor[(2, 5), float32]", "%w: Tensor[(3, 5), float32]"
    path.write_text(f"def @main({x}, {w}) {{ nn.dense(%x, %w, units=None) }}")
    path.with_suffix(".params").write_bytes(tvm.runtime.save_param_dict({"w": randn(3, 5)}))


def write_distances(path):
    page = fenced(ROOT / "docs/own-kernel.md")
    path.write_text(next(text for language, text in page if language == "python"))


STAND_INS = {
    "distances.py": write_distances,
    "speech.npz": lambda path: np.savez(path, input_features=randn(1, 80, 3000)),
    "model.onnx": lambda path: onnx.save(layer(), path),
    "sequences.onnx": lambda path: onnx.save(layer(["batch", "sequence", 16]), path),
    "model_quantized.onnx": lambda path: onnx.save(quantized(layer(), "QDQ"), path),
    "model.relay": write_relay,
    "net.py": lambda path: path.write_text("import torch\n\nnet = torch.nn.Tanh().eval()\n"),
    "samples.npz": lambda path: np.savez(path, x=randn(2, 1, 3, 224, 224)),
    **dict.fromkeys(["some.npz", "others.npz"], lambda path: np.savez(path, x=randn(3, 4, 16))),
    "resnet18.so": lambda path: fusetune.build("resnet18", output=path),
    "model.so": lambda path: fusetune.build(layer(), target="cpu:neon", threads=4, output=path),
    "l4.jsonl": lambda path: write_log(path, kind="cuda", model="NVIDIA L4", isa="sm_89"),
    "from-the-board.jsonl": lambda path: write_log(path, kind="cpu", isa="neon", threads=4),
}


class SmallResnet(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 16, 4, stride=28)

    def forward(self, x):
        return super().forward(x).relu()


@pytest.fixture
def small_resnets(monkeypatch):
    def create(name, whole=builtin.create):
        return SmallResnet().eval() if name.startswith("resnet") else whole(name)

    monkeypatch.setattr(builtin, "create", create)


@pytest.fixture
def run_block(small_resnets, monkeypatch):
    """`fusetune` runs in this process, which saves its imports, and the rest in a shell."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])

    def end(server):
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.communicate()

    def run_fusetune(arguments):
        if arguments[0] != "serve":
            assert main(arguments) == 0, arguments
            return
        command = [sys.executable, "-m", "fusetune", *arguments]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        servers.callback(end, server)
        assert b"listens on 127.0.0.1" in server.stdout.readline()

    def run(block):
        lines = [edited(each).replace("9190", port) for each in commands(block) if is_run(each)]
        for name, write in STAND_INS.items():
            if any(f" {name}" in each for each in lines):
                write(Path(name))
        for is_fusetune, group in groupby(lines, lambda line: line.startswith("fusetune ")):
            if is_fusetune:
                for line in group:
                    run_fusetune(shlex.split(line)[1:])
            else:
                script, environment = "\n".join(group), dict(os.environ)
                if "emulator/run.py" in script:
                    environment.pop("CUDA_VISIBLE_DEVICES", None)
                subprocess.run(["sh", "-ec", script], env=environment, check=True)

    with ExitStack() as servers:
        yield run


@pytest.mark.filterwarnings("ignore:nothing was run")
@pytest.mark.parametrize(
    "block", [each for each in SHELL_BLOCKS if any(map(is_run, commands(*each.values)))]
)
def test_a_shell_example_runs(block, run_block, capfd):
    if "sm_90a" in block and driver.local_gpu().isa != "sm_90":
        pytest.skip("needs --arch sm_90")
    if "generated_code.py" in block and not (ROOT / ".git").exists():
        pytest.skip("this is no clone")
    run_block(block)
    if "./example" in block:
        assert capfd.readouterr().out.endswith(": 40 bytes\n")
    if "distances.py" in block:
        printed = capfd.readouterr().out
        assert "(measured)" in printed and printed.count("1 are measured") == 2, "not one key"
    if "--dump-ir ir" in block:
        (line,) = Path("ir/19_form_kernels.jsonl").read_text().splitlines()
        assert json.loads(line)["workload"]["epilogue"] == ["add y x0", "relu t0"]
        assert Path("net.module.so").exists()


@pytest.mark.parametrize("block", blocks("python"))
def test_a_python_example_runs(block):
    """TVMScript reads a function's source from its file."""
    path = Path("example.py").absolute()
    path.write_text(block.replace('budget="10s"', "trials=2"))
    exec(compile(path.read_text(), path, "exec"), names := {})
    assert "y" not in names or abs(names["y"]).max() > 0
    assert all(Path(each).exists() for each in re.findall(r'\.save\("(.*?)"', block))


@pytest.mark.gpu
@pytest.mark.parametrize("block", blocks("py"))
def test_a_fragment_for_a_gpu_runs(block):
    """Where torch cannot use the GPU, TVM's tensors and the driver's own capture stand in."""
    network, stream = nn.Embedding(9, 8).eval(), Stream()
    ids, has_torch = torch.tensor([[3, 1, 8]]), torch.cuda.is_available()
    if "torch.cuda.graph" in block:
        network, ids = nn.Tanh().eval(), torch.randn(3, 8)
    module = fusetune.build(network, ids, target="cuda", output="bert.so")
    if not is_emulated:
        block = block.replace("cuda:1", "cuda:0")
    index = int("cuda:1" in block)
    x = ids.to(f"cuda:{index}") if has_torch else upload(ids.numpy(), index)
    names = {"fusetune": fusetune, "module": module, "ids": x, "x": x}
    if has_torch:
        exec(block, names := names | {"torch": torch, "graph": torch.cuda.CUDAGraph()})
        if "y" in names:
            names["graph"].replay()
        result = names.get("y", names.get("logits")).cpu()
    else:
        graphs = []

        def capture(_):
            graphs.append((stack := ExitStack()).enter_context(stream.capture()))
            return stack

        stand_in = SimpleNamespace(cuda=SimpleNamespace(graph=capture))
        exec(block, names := names | {"torch": stand_in, "graph": None})
        for graph in graphs:
            stream.replay(graph)
            stream.wait()
            driver.call("cuGraphExecDestroy", graph)
        result = names.get("y", names.get("logits"))
    assert_close(np.array(tvm.runtime.from_dlpack(result).numpy()), network(ids).detach().numpy())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_block_is_of_a_kind_that_is_run(page):
    """`text` is for what a command prints, and `py` for a fragment that needs a GPU's module."""
    found = list(fenced(page))
    assert 2 * len(found) == len(re.findall(r"```+|~~~+", page.read_text()))
    assert {language for language, _ in found} <= {"sh", "python", "py", "text"}
    printed = "".join(text for language, text in found if language == "text")
    assert not re.search(r"^(\$ |fusetune \w+ |python |pip |import )", printed, re.MULTILINE)


def test_each_exception_is_still_needed():
    def is_found(pattern):
        return any(re.search(pattern, each) for each in COMMANDS)

    assert [each for each in (*NOT_RUN, *EDITS) if not is_found(each)] == []


def test_the_commands_that_the_default_run_leaves_out_are_valid(monkeypatch):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, arguments=None):
        """`study.py` first parses a study's name alone."""
        options = parse_args(parser, arguments)
        return options if arguments else sys.exit(0)

    for command in COMMANDS:
        command = re.sub(r".*python scripts/tune.py", "fusetune tune", command)
        if command.startswith("fusetune "):
            make_parser().parse_args(shlex.split(command)[1:])
        elif re.match(WHOLE_BENCHMARKS, command):
            with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^0$"):
                patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
                patch.setattr(sys, "argv", shlex.split(edited(command))[1:])
                runpy.run_path(sys.argv[0], run_name="__main__")
        elif script := re.search(r"python ((scripts|tests)/\S+\.py)", command):
            assert (ROOT / script[1]).exists()
