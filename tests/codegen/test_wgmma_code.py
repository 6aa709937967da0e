"""What the compiler makes of the wgmma templates, beside a kernel that was timed on an H100."""

import re
import subprocess
from collections import Counter
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from emulator import reference_gemm
from networks import channels_last, fused
from torch import nn

import fusetune
from fusetune.backends.cuda import nvrtc
from fusetune.backends.registry import backend_for
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.records.index import RecordIndex
from fusetune.schedules.cuda.templates.warpgroup_gemm import WarpgroupGemm
from fusetune.search.choose import choose
from fusetune.search.task import make_tasks

HOPPER = GPU_ARCHITECTURES["sm_90"]
EXCLUSIVE = replace(HOPPER, is_exclusive=True)
# The sizes, and the reference kernel's best time in µs.
MEASURED = {
    (128, 2304, 768): 3.5,
    (128, 768, 768): 3.0,
    (128, 3072, 768): 3.8,
    (128, 768, 3072): 5.0,
    (4096, 3072, 768): 31.5,
    (4096, 4096, 4096): 186,
    (1, 14, 256, 256, 3): 4.1,
    (1, 7, 512, 512, 3): 4.5,
    (32, 56, 64, 64, 3): 21,
}
QUICK = [(128, 768, 3072), (32, 56, 64, 64, 3)]
COPIES = "LDGSTS|UBLKCP|UTMALDG"


def task_of(sizes):
    """The layer with a bias and a ReLU, from float16 to float16, as the reference computes it."""
    if len(sizes) == 3:
        network, shape = nn.Sequential(nn.Linear(sizes[2], sizes[1]), nn.ReLU()), sizes[::2]
    else:
        batch, side, channels, features, window = sizes
        conv = nn.Conv2d(channels, features, window, padding=window // 2)
        network = channels_last(lambda conv, x: conv(x).relu(), conv)
        shape = batch, side, side, channels
    x = torch.empty(shape, dtype=torch.half)
    graph = fused(network.half().eval(), x, precision="fp16", narrow_types=["float16"])
    (task,) = make_tasks([graph], EXCLUSIVE)
    return task


def compiled(template, knobs):
    source = backend_for(template.device).source(template.emit(knobs), "kernel")
    return nvrtc.compile_cuda(source, template.device.isa)


def loops(cubin, folder):
    """Return the instructions of each loop."""
    (tool,) = (each for each in metadata.files("nvidia-cuda-nvdisasm") if each.name == "nvdisasm")
    (folder / "kernel.cubin").write_bytes(cubin)
    text = subprocess.check_output([tool.locate(), "-c", folder / "kernel.cubin"], text=True)
    names, labels, found = [], {}, []
    for line in text.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)", line):
            names.append(instruction[1])
            if (jump := re.search(r"BRA.*(\.L_x_\d+)", line)) and jump[1] in labels:
                found.append(names[labels[jump[1]] :])
    return found


def main_loop(cubin, folder):
    """The loop over the depth. Where the loaders have one of their own, both count."""
    every = loops(cubin, folder)

    def innermost(*patterns):
        holds = (own for own in every if all(re.search(p, " ".join(own)) for p in patterns))
        return min(holds, key=len)

    multiplying = innermost("HGMMA")
    if "LDGSTS" in " ".join(multiplying):
        return multiplying
    return multiplying + innermost("LDGSTS|UTMALDG", "SYNCS.PHASECHK")


def telling(names):
    return Counter(name for name in names if re.match(f"HGMMA|{COPIES}", name))


CASES = [pytest.param(s, marks=[pytest.mark.slow] * (s not in QUICK), id=str(s)) for s in MEASURED]


@pytest.mark.parametrize("sizes", CASES)
def test_the_main_loop_is_that_of_the_reference(sizes, tmp_path):
    template = WarpgroupGemm(task_of(sizes).workload, EXCLUSIVE)
    work = (reference_gemm.matmul if len(sizes) == 3 else reference_gemm.convolution)(*sizes)
    for loads in template.space.choices["loads"]:
        own = (each for each in template.space if each["loads"] == loads)
        knobs = min(own, key=lambda each: template.estimate(each).seconds)
        (launch,) = template.launches(knobs)
        same = {name.upper(): knobs[name] for name in ("loads", "stages", "split")}
        same |= {"BM": knobs["rows"], "BN": knobs["columns"], "BLOCKS": launch.blocks}
        source = reference_gemm.source(work | same | {"GROUPS": min(knobs["rows"] // 64, 2)})
        _, cubin = nvrtc._run_nvrtc(source, "sm_90a", "CUBIN")
        kernel = compiled(template, knobs)
        ours, theirs = main_loop(kernel.cubin, tmp_path), main_loop(cubin, tmp_path)
        print(sizes, knobs, len(ours), len(theirs), f"{len(ours) / len(theirs):.2f}")
        assert telling(ours) == telling(theirs) and len(telling(ours)) >= 2
        assert len(ours) <= 1.15 * len(theirs)
        assert not kernel.spill_bytes and not kernel.is_serialized


@pytest.mark.parametrize("sizes", CASES)
def test_the_default_follows_what_won_on_the_hardware(sizes):
    (choice,) = choose([task_of(sizes)], RecordIndex())
    knobs, is_small = choice.schedule.knobs, MEASURED[sizes] < 10
    assert choice.schedule.template.name == WarpgroupGemm.name
    assert (knobs["loads"], knobs["persistent"] > 0) == ((0, False) if is_small else (2, True))
    assert (knobs["split"] > 1) == (is_small and sizes[-1] != 768)
    assert 1e6 * choice.seconds == pytest.approx(MEASURED[sizes], rel=0.25)


@pytest.mark.filterwarnings("ignore:nothing was run")
@pytest.mark.parametrize("model", ["bert_mini", pytest.param("resnet50", marks=pytest.mark.slow)])
def test_a_build_uses_wgmma_and_keeps_it_out_of_the_ptx(model, monkeypatch):
    kernels, compile_cuda = {}, nvrtc.compile_cuda

    def noted(source, isa):
        kernels[re.search(r"void .*?(k\d+)_", source)[1]] = made = compile_cuda(source, isa)
        return made

    monkeypatch.setattr("fusetune.backends.cuda.imports.compile_cuda", noted)
    module = fusetune.build(model, target="cuda:sm_90", precision="fp16")
    products = [each for each in module.kernels if each.flops > 1e7]
    with_wgmma = [e for e in products if "wgmma" in kernels[e.name.split("_")[0]].source]
    # A first convolution has 3 channels in float32, and may do as well with mma.sync.
    assert products and with_wgmma in (products, products[1:])
    assert all(each.launches == 1 for each in module.kernels)
    for kernel in kernels.values():
        assert not kernel.spill_bytes and not kernel.is_serialized
        assert "wgmma" not in kernel.ptx and ".target sm_90\n" in kernel.ptx


def test_a_serialised_wgmma_is_noticed():
    template = WarpgroupGemm(task_of(QUICK[0]).workload, HOPPER)
    source = compiled(template, next(iter(template.space))).source
    touched = re.sub(r"(wgmma_\w+\(\(&\((\w+)\[.*\n)", r"\1\2[0] += 1;\n", source)
    assert touched != source and nvrtc.compile_cuda(touched, "sm_90").is_serialized
