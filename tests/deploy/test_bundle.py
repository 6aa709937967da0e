import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from cuda_streams import needs_emulator, traced
from networks import Function, assert_close, in_float64, onnx_model, randn
from onnx.helper import make_node
from released.test_gpu_formats import FORMAT_1, stored_network
from torch import nn
from torch.nn import functional as f

import fusetune
from fusetune.cli.main import main
from fusetune.system import driver, host
from fusetune.system.installation import pinned_tvm

FOLDER = Path("à livrer")
CROSS_LINKER = "aarch64-linux-gnu-gcc"
needs_cross_linker = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which(CROSS_LINKER), reason="no cross linker"
)


def build_example(capsys, *options, **environment):
    capsys.readouterr()
    assert main(["bundle", "model.so", "-o", str(FOLDER), "--json", *options]) == 0
    line = json.loads(capsys.readouterr().out)["build"]
    assert line in (FOLDER / "README.md").read_text()
    strict = f"{line} -Wall -Werror"
    subprocess.run(strict, shell=True, check=True, cwd=FOLDER, env=os.environ | environment)


def run_example(inputs, outputs, *launcher):
    for number, array in enumerate(inputs):
        array.tofile(f"in{number}")
    files = [f"in{i}" for i in range(len(inputs))] + [f"out{i}" for i in range(outputs)]
    return subprocess.run([*launcher, FOLDER / "example", *files], capture_output=True, text=True)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_runs_the_model_with_no_python(capsys, target):
    name, table, weights = 'ids "é"\\\n??/ */', randn(9, 12), randn(12, 5, seed=1)
    nodes = [
        make_node("Gather", ["table", name], ["rows"]),
        make_node("MatMul", ["rows", "weights"], ["y"]),
        make_node("Add", ["shifted", "shifted"], ["doubled"]),
        make_node("Gather", ["table", "doubled"], ["%s"]),
    ]
    inputs = {name: ([7], onnx.TensorProto.INT64), "shifted": ([], onnx.TensorProto.INT64)}
    model = onnx_model(nodes, inputs, ["y", "%s"], {"table": table, "weights": weights})
    ids, shifted = np.array([8, 0, 3, 3, 1, 7, 2]), np.array(3)
    fusetune.build(model, (ids, shifted), target=target, output="model.so")
    build_example(capsys)
    assert (FOLDER / "licenses/apache_tvm/LICENSE").read_text().count("Apache License")
    assert (FOLDER / "licenses/apache_tvm_ffi/NOTICE").exists()

    result = run_example([ids, shifted], 2)
    assert result.stdout == "y: 140 bytes\n%s: 48 bytes\n", result.stderr
    assert_close(np.fromfile("out0", np.float32).reshape(7, 5), table[ids] @ weights)
    assert_close(np.fromfile("out1", np.float32), table[6])
    assert "python" not in subprocess.check_output(["ldd", FOLDER / "example"], text=True)
    for wrong, message in (
        ([ids + 1, shifted], f"{name} has an index out of range"),
        ([ids, shifted + 2], "include 10, but"),
        ([ids[1:], shifted], "in0 has the wrong size"),
    ):
        result = run_example(wrong, 2)
        assert result.returncode == 1 and message in result.stderr


@pytest.mark.gpu
@needs_emulator
@pytest.mark.parametrize("is_released", [False, True])
def test_from_c_a_run_is_one_graph_launch_and_format_1_still_runs(capsys, is_released):
    if driver.local_gpu().isa != "sm_90":
        pytest.skip("the stored modules are for sm_90")
    network, inputs = stored_network()
    if is_released:
        shutil.copy(FORMAT_1, "model.so")
    else:
        fusetune.build(network, inputs, output="model.so")
    build_example(capsys)
    with traced() as counts:
        result = run_example([each.numpy() for each in inputs], 2)
    assert result.returncode == 0, result.stderr
    assert (counts["graph"], counts["launch"]) == ((0, 5) if is_released else (1, 2))
    for number, expected in enumerate(in_float64(network, inputs)):
        assert_close(np.fromfile(f"out{number}", np.float32), expected.ravel())


def test_a_bundle_replaces_only_a_bundle(capsys):
    fusetune.build(nn.ReLU().eval(), randn(3), output="model.so")
    Path("README.md").write_text("mine")
    assert main(["bundle", "model.so", "-o", "."]) == 1
    assert "holds other files" in capsys.readouterr().err
    assert Path("README.md").read_text() == "mine"
    assert main(["bundle", "model.so", "-o", "new"]) == 0
    assert main(["bundle", "new/model.so", "-o", "new"]) == 0
    assert Path("new/model.so").read_bytes() == Path("model.so").read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86's linker")
def test_a_module_builds_for_an_instruction_set_that_is_not_here(monkeypatch, capsys):
    layer, x, available = nn.Linear(20, 30).eval(), torch.randn(9, 20), host.instruction_sets()
    with monkeypatch.context() as older:
        older.setattr(host, "instruction_sets", lambda: ["sse4"])
        with pytest.warns(UserWarning, match="neither verified nor timed: it needs the avx2"):
            fusetune.build(layer, x, target="cpu:avx2", output="model.so")
        assert main(["tune", "mlp", "--target", "cpu:avx2"]) == 1
        assert "`fusetune build MODEL --target cpu:avx2`" in capsys.readouterr().err
    if "avx2" in available:
        assert_close(fusetune.load("model.so")(x.numpy()), in_float64(layer, [x])[0])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AArch64 is not foreign here")
def test_a_missing_cross_linker_is_named(monkeypatch, capsys):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if "aarch64" in name else which(name))
    assert main(["build", "mlp", "--target", "cpu:neon"]) == 1
    assert "apt install gcc-aarch64-linux-gnu" in capsys.readouterr().err


@needs_cross_linker
@pytest.mark.filterwarnings("ignore:nothing was run")
def test_an_aarch64_module_is_neither_run_nor_bundled_with_this_machines_runtime(capsys):
    fusetune.build(nn.Linear(4, 4).eval(), randn(3, 4), target="cpu:neon", output="model.so")
    assert main(["run", "model.so"]) == main(["bundle", "model.so", "-o", "new"]) == 1
    errors = capsys.readouterr().err
    assert "needs the neon instruction set" in errors and "manylinux_2_28_aarch64" in errors
    assert not Path("new").exists()


def every_template(conv, depthwise, linear, norm, x):
    x = f.max_pool2d(f.silu(depthwise(conv(x).relu())), 2)
    tokens = norm(f.gelu(linear(x.flatten(2).mT)))
    return f.scaled_dot_product_attention(tokens, tokens, tokens).softmax(-1).log()


@needs_cross_linker
@pytest.mark.download
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="no qemu-user")
@pytest.mark.filterwarnings("ignore:nothing was run")
@pytest.mark.parametrize(
    ("isa", "precision"), [("neon", "fp32"), ("neon", "int8"), ("neon-dotprod", "int8")]
)
def test_aarch64_computes_the_same_under_qemu(capsys, isa, precision):
    pins = [f"{name}=={version}" for name, version in pinned_tvm().items()]
    install = [
        "install",
        "-q",
        "--target",
        "arm",
        "--platform",
        "manylinux_2_28_aarch64",
        "--no-deps",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install, *pins], check=True)
    convs = nn.Conv2d(35, 38, 3, padding=1), nn.Conv2d(38, 38, 3, groups=38)
    network = Function(every_template, *convs, nn.Linear(38, 27), nn.LayerNorm(27))
    x = torch.randn(2, 35, 21, 18)
    options = {"precision": precision, "calibration": x[None]} if precision == "int8" else {}
    fusetune.build(network, x, target=f"cpu:{isa}", threads=2, output="model.so", **options)
    build_example(capsys, "--runtime", "arm", CC=CROSS_LINKER)
    result = run_example([x.numpy()], 1, "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    assert result.returncode == 0, result.stderr
    # The module for this machine has been verified, and has the same integers.
    (expected,) = (
        [fusetune.build(network, x, **options)(x.numpy())] if options else in_float64(network, [x])
    )
    actual = np.fromfile("out0", np.float32).reshape(expected.shape)
    assert_close(actual, expected, 2e-3 if options else 2e-5)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_takes_sizes_from_a_range(capsys, target):
    network = nn.Sequential(nn.Embedding(9, 12), nn.Linear(12, 5), nn.Softmax(1))
    ranges = {"batch": "1..3", "n": "2..20:2"}
    fusetune.build(
        network, input=["input=batch,n:int64"], dim=ranges, target=target, output="model.so"
    )
    build_example(capsys)

    def run(ids, *sizes):
        ids.tofile("in")
        command = [FOLDER / "example", *sizes, "in", "out"]
        return subprocess.run(command, capture_output=True, text=True)

    for shape in (3, 14), (1, 2):
        ids = np.random.default_rng(0).integers(9, size=shape)
        assert run(ids, f"n={shape[1]}", f"batch={shape[0]}").returncode == 0
        expected = network(torch.from_numpy(ids)).detach().numpy()
        assert_close(np.fromfile("out", np.float32).reshape(expected.shape), expected)
    assert "built for n=2..20 in steps of 2" in run(ids, "n=7").stderr
    assert "usage: example, batch=SIZE, n=SIZE" in run(ids, "m=2").stderr
    assert "must lie from 0 to 8" in run(ids + 9, "batch=1", "n=2").stderr
