import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from networks import Function, assert_close, randn
from torch import nn

import fusetune
from fusetune import FusetuneError
from fusetune.core.arrays import aligned
from fusetune.formats import manifest
from fusetune.system import host

A, B = randn(5, 7), randn(7, 3, seed=1)


class Product(nn.Module):
    def forward(self, a, b):
        return a @ b


@pytest.fixture(scope="module")
def module():
    return fusetune.build(Product().eval(), (A, B), threads=2)


def test_inputs_go_by_position_or_name_and_outputs_are_of_their_kind(module):
    assert_close(module(A, b=B), A @ B)
    result = module(torch.tensor(A, requires_grad=True), torch.tensor(B))
    assert isinstance(result, torch.Tensor)
    assert_close(result.numpy(), A @ B)


def test_strided_and_read_only_arrays_work_and_outputs_outlive_the_next_call(module):
    frozen = np.frombuffer(b"_" + B.tobytes(), np.float32, offset=1).reshape(B.shape)
    first = module(np.asfortranarray(A), frozen)
    module(-A, B)
    assert_close(first, A @ B)
    assert first.flags.writeable


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((A[:2], B), r"shape \(2, 7\), .* built for \(5, 7\); rebuild with --input a=2,7"),
        ((A.astype(np.float64), B), "dtype float64, .* built for float32"),
        ((A,), r"takes \['a', 'b'\]"),
        ((A, B, B), "got 3 inputs"),
    ],
)
def test_a_wrong_call_says_what_was_expected(module, args, message):
    with pytest.raises(FusetuneError, match=message):
        module(*args)


def test_threads_can_share_a_module(module):
    with ThreadPoolExecutor(3) as pool:
        for scale, result in enumerate(pool.map(lambda k: module(A * k, B), range(1, 30)), 1):
            assert_close(result, scale * A @ B)


def test_running_leaves_the_callers_cpus_alone(module):
    def affinity_after_a_call():
        module(A, B)
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(affinity_after_a_call).result() == os.sched_getaffinity(os.getppid())


def test_a_module_saved_over_a_loaded_one_disturbs_neither(module):
    module.save("dossier é/model")
    old = fusetune.load("dossier é/model", threads=1)
    fusetune.build(nn.ReLU().eval(), A).save("dossier é/model")
    assert_close(fusetune.load("dossier é/model")(A), np.maximum(A, 0))
    assert_close(old(A, B), A @ B)


def test_stock_tvm_loads_a_module(module):
    module.save("model.so")
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cpu())
    assert_close(machine["main"](tvm.runtime.tensor(A), tvm.runtime.tensor(B))[0].numpy(), A @ B)


@pytest.mark.parametrize("size", [5, 50_000])
def test_an_output_that_is_an_input_or_a_weight_is_a_copy(size):
    network = Function(lambda w, x: (x, x.view(-1, 5), w), torch.randn(size))
    x, weight = aligned(randn(size)), network.layers[0].detach().numpy()
    module = fusetune.build(network, x)
    first = module(x)
    for each in module(-x):
        each[...] = 0
    x[...] = 0
    for actual, expected in zip(first, (randn(size), randn(size), weight), strict=True):
        np.testing.assert_array_equal(actual.ravel(), expected)
    np.testing.assert_array_equal(module(x)[2], weight)


def test_a_call_leaves_an_input_that_it_reads_in_place_alone():
    x = aligned(randn(50_000))
    module = fusetune.build(Function(lambda x: x.clone().relu_() + 1), x)
    assert_close(module(x), randn(50_000).clip(0) + 1)
    np.testing.assert_array_equal(x, randn(50_000))


def manifest_of(data):
    return data[-48 - int.from_bytes(data[-48:-40], "little") : -48]


def signed(code, text):
    data = code + text + len(text).to_bytes(8, "little")
    return data + hashlib.sha256(data).digest() + b"FUSETUNE"


def test_fields_that_a_later_release_adds_are_passed_over(module):
    module.save("model.so")
    data = Path("model.so").read_bytes()
    text = manifest_of(data).replace(b'"name"', b'"later": 1, "name"')
    Path("later.so").write_bytes(signed(data, text))
    assert_close(fusetune.load("later.so")(A, B), A @ B)


def test_fields_that_an_earlier_release_lacked_get_their_defaults(module):
    module.save("model.so")
    data = Path("model.so").read_bytes()
    stored = json.loads(manifest_of(data))
    del stored["weights"], stored["dependent_launch"], stored["variants"][0]["inputs"][0]["path"]
    Path("earlier.so").write_bytes(signed(data, json.dumps(stored).encode()))
    earlier = fusetune.load("earlier.so")
    assert earlier.variants == module.variants
    assert_close(earlier(A, B), A @ B)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:5000], "no fusetune manifest"),
        (lambda data: Path(sys.executable).read_bytes(), "no fusetune manifest"),
        (lambda data: signed(data[:5000], b"[]"), "cannot read the manifest"),
        (lambda data: signed(b"no code", manifest_of(data)), "cannot load"),
        (lambda data: b"", "no fusetune manifest"),
        (lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:], "fails its checksum"),
    ],
)
def test_a_damaged_file_is_refused(module, tmp_path, damage, message):
    path = tmp_path / "model.so"
    module.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FusetuneError, match=message):
        fusetune.load(path)


def test_a_newer_format_and_a_missing_instruction_set_are_refused(module, monkeypatch):
    module.save("model.so")
    monkeypatch.setattr(host, "instruction_sets", lambda: ["another"])
    with pytest.raises(FusetuneError, match="instruction set, and this processor has another"):
        fusetune.load("model.so")
    monkeypatch.setattr(manifest, "FORMAT", 0)
    with pytest.raises(FusetuneError, match="upgrade fusetune"):
        fusetune.load("model.so")


def test_a_torch_tensor_counts_by_its_values_however_it_keeps_them():
    module, x = fusetune.build(nn.Tanh().eval(), torch.randn(6, 6)), torch.randn(6, 6)
    shifted = torch.randn(37)[1:].view(6, 6)
    for each in (x, x.T, shifted, x[:1].expand(6, 6), x.clone().requires_grad_(), nn.Parameter(x)):
        with torch.device("meta"):
            actual = module(each)
        assert_close(actual.numpy(), each.detach().double().tanh().numpy())
    for each in (x.to("meta"), x.to_sparse(), torch._neg_view(x)):
        with pytest.raises(FusetuneError, match="is not a CPU array"):
            module(each)
    with pytest.raises(FusetuneError, match="has dtype float64"):
        module(x.double())
