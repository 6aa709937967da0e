import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import Function, assert_close, fused, tasks_of

import fusetune
from fusetune.cli.main import main, make_parser
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.core.families import FAMILIES
from fusetune.core.workload import Workload
from fusetune.fusion.options import FUSIONS
from fusetune.measure.cases import make_case
from fusetune.schedules.registry import TEMPLATES, families_on
from fusetune.system.installation import pinned_tvm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_example(page):
    (example,) = examples(page)
    exec(example, names := {})
    return names


@pytest.mark.parametrize(
    ("page", "written"), [("README.md", "model.so"), ("docs/usage.md", "mlp.so")]
)
def test_the_python_examples_run(page, written):
    assert abs(run_example(page)["y"]).max() > 0
    assert Path(written).exists()


@pytest.mark.parametrize(
    "page",
    [
        "frontends",
        "ranges",
        "torch",
        "torch-compile",
        "onnx",
        "state",
        "integers",
        pytest.param("decoders", marks=pytest.mark.slow),
    ],
)
def test_the_examples_of_each_frontend_run(page):
    for example in examples(f"docs/{page}.md"):
        exec(example, names := {})
        assert names.keys() & {"module", "model"}


def test_the_pattern_example_runs():
    assert len(run_example("docs/fusion.md")["module"].kernels) == 1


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
        case = make_case(task.function)
    finally:
        FAMILIES.remove(wave)
    (kernel,) = module.kernels
    assert (kernel.template, kernel.ops[-3:]) == ("cpu.wave", ("cos", "multiply", "relu"))
    assert_close(module(a, b).numpy(), (a.double().T.cos() * b).relu().numpy())
    assert stored.family == wave("cos") and on_gpu.workload.family.name == "generic"
    x, y = (torch.from_numpy(each).reshape(9, 9) for each in case.inputs)
    assert_close(case.expected[0], (x.double().T.cos() * y).relu().numpy())


@pytest.mark.parametrize("page", ["architecture", "walk-through", "templates"])
def test_the_files_that_a_page_names_exist(page):
    text = (ROOT / f"docs/{page}.md").read_text().replace("schedules/cpu/templates/flat.py", "")
    named = re.findall(r"`((?:tune|frontends|schedules|records|scripts|tests)/[\w/.]*)`", text)
    assert named and [each for each in named if not (ROOT / each).exists()] == []


@pytest.mark.slow
def test_the_walk_through_runs():
    (example,) = examples("docs/walk-through.md", "sh")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", example], env=os.environ | {"PATH": path}, check=True)
    (line,) = Path("ir/19_form_kernels.jsonl").read_text().splitlines()
    assert json.loads(line)["workload"]["epilogue"] == ["add y x0", "relu t0"]
    assert Path("net.module.so").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_of_a_page_are_valid(page):
    for line in "".join(examples(page, "sh")).splitlines():
        command = re.sub(r".*python scripts/tune.py", "fusetune tune", line)
        if command.startswith("fusetune "):
            make_parser().parse_args(shlex.split(command, comments=True)[1:])
        elif script := re.search(r"python ((scripts|tests)/\S+\.py)", line):
            assert (ROOT / script[1]).exists()


@pytest.mark.parametrize("page", ["usage", "integers", "weights"])
def test_the_commands_on_the_smallest_model_run(page):
    lines = "".join(examples(f"docs/{page}.md", "sh")).splitlines()
    commands = [shlex.split(each, comments=True)[1:] for each in lines if " mlp" in each]
    assert commands
    for command in commands:
        assert main([*command, *["--trials=1"] * (command[0] == "tune")]) == 0


def test_the_bundle_example_runs():
    (example,) = [each for each in examples("docs/deployment.md", "sh") if "./example" in each]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    output = subprocess.check_output(["sh", "-ec", example], env=os.environ | {"PATH": path})
    assert output.endswith(b": 40 bytes\n")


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
