"""The docs agree with the source. test_examples.py runs their examples."""

import json
import re
from pathlib import Path

import pytest
import torch
from networks import Function, assert_close, fused, tasks_of

import fusetune
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.core.families import FAMILIES
from fusetune.core.workload import Workload
from fusetune.fusion.options import FUSIONS
from fusetune.measure.cases import make_cases
from fusetune.schedules.registry import TEMPLATES, families_on
from fusetune.system.installation import pinned_tvm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_example(page):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(example, names := {})
    return names


def test_the_template_example_computes(monkeypatch):
    flat = run_example("docs/templates.md")["Flat"]
    monkeypatch.setitem(TEMPLATES, "cpu", (flat,))
    a, b = torch.randn(2, 7, 131)
    module = fusetune.build(Function(lambda a, b: (a * b).tanh()), (a, b))
    assert [kernel.template for kernel in module.kernels] == [flat.name]
    assert_close(module(a, b).numpy(), (a.double() * b).tanh().numpy())


def test_the_recipe_adds_a_family(monkeypatch):
    example = run_example("docs/architecture.md")
    wave, template = example["Wave"], example["ScalarWave"]
    FAMILIES.append(wave)
    monkeypatch.setitem(TEMPLATES, "cpu", (*TEMPLATES["cpu"], template))
    network, (a, b) = Function(lambda a, b: (a.T.cos() * b).relu()), torch.randn(2, 9, 9)
    try:
        module = fusetune.build(network, (a, b))
        (on_gpu,) = fused(network, a, b, families=families_on(GPU_ARCHITECTURES["sm_80"])).calls
        (task,) = tasks_of(network, a, b)
        stored = Workload.from_json(json.loads(task.workload.key))
        case = make_cases(task.function)[0]
    finally:
        FAMILIES.remove(wave)
    (kernel,) = module.kernels
    assert (kernel.template, kernel.ops[-3:]) == ("cpu.wave", ("cos", "multiply", "relu"))
    assert_close(module(a, b).numpy(), (a.double().T.cos() * b).relu().numpy())
    assert stored.family == wave("cos") and on_gpu.workload.family.name == "program"
    x, y = (torch.from_numpy(each).reshape(9, 9) for each in case.inputs)
    assert_close(case.expected[0], (x.double().T.cos() * y).relu().numpy())


@pytest.mark.parametrize("page", ["architecture", "walk-through", "templates"])
def test_the_files_that_a_page_names_exist(page):
    text = (ROOT / f"docs/{page}.md").read_text().replace("schedules/cpu/templates/flat.py", "")
    named = re.findall(r"`((?:tune|frontends|schedules|records|scripts|tests)/[\w/.]*)`", text)
    assert named and [each for each in named if not (ROOT / each).exists()] == []


def test_the_install_commands_name_the_tvm_that_is_needed():
    named = re.findall(r"(apache-tvm[\w-]*)==([\w.]+)", "".join(p.read_text() for p in PAGES))
    assert set(named) == set(pinned_tvm().items())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_every_fusion_is_documented():
    text = (ROOT / "docs/fusion.md").read_text()
    assert re.findall(r"^\| `([a-z][a-z-]+)` \|", text.split("## The fusions")[1], re.M) == [
        *FUSIONS
    ]
