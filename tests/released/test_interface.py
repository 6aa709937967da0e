"""What the user docs show. A line leaves interface.txt only with a step in CHANGELOG.md."""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path

import numpy as np

import fusetune
from fusetune.cli.main import main, make_parser
from fusetune.runtime.module import Instance

PINNED = Path(__file__).with_name("interface.txt")
DOCS = Path(__file__).parents[2] / "docs"
FOR_CONTRIBUTORS = ("architecture", "templates", "walk-through")
PAGES = "".join(each.read_text() for each in DOCS.glob("*.md") if each.stem not in FOR_CONTRIBUTORS)
SHOWN = {word for code in re.findall(r"`+([^`]+)`+", PAGES) for word in re.findall(r"\w+", code)}


def signature(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "" if each.kind is each.KEYWORD_ONLY else f" {position}"
        yield f"{name}({each.replace(annotation=each.empty)}) {each.kind.description}{place}"


def members(name, kind):
    for key, member in vars(kind).items():
        if key == "__call__" or not key.startswith("_"):
            yield f"{name}.{key}"
            yield from signature(f"{name}.{key}", member) if callable(member) else ()


def fields(name, value):
    """Spell the keys of JSON, or the fields of what a module says about itself."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from fields(f"{name}[]", item)
    elif dataclasses.is_dataclass(value):
        yield from fields(name, vars(value))
    elif isinstance(value, dict) and not name.endswith(("knobs", "sizes", ".inputs")):
        for key, item in value.items():
            yield f"{name}.{key}"
            yield from fields(f"{name}.{key}", item)


def python_interface():
    for name in fusetune.__all__:
        value = getattr(fusetune, name)
        yield name
        yield from members(name, value) if inspect.isclass(value) else signature(name, value)
    yield from members("Module.instance()", Instance)
    yield from signature("Pattern", fusetune.Pattern)


def flags(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from flags(f"{name} {word}", command)
        elif not isinstance(action, argparse._HelpAction):
            form = {None: "VALUE", 0: "switch"}.get(action.nargs, f"VALUE{action.nargs}")
            form += " repeatable" * isinstance(action, argparse._AppendAction)
            form += " required" * action.required
            if action.nargs is None and action.default not in (None, []):
                form += f" default={action.default}"
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"{name} {flag} {form}"
                yield from (f"{name} {flag} choice {each}" for each in action.choices or ())


def summaries(capsys):
    Path("net.py").write_text("import torch\nnet = torch.nn.Linear(9, 7).eval()")
    np.savez("in.npz", input=np.random.default_rng(0).standard_normal((3, 9), np.float32))
    model, log = "net.py:net --inputs in.npz --threads 1", "a.jsonl"
    for title, arguments in {
        "tune": f"{model} --trials 1 --log {log} -o net.module.so",
        "build": model,
        "explain": "net.py:net --input input=3,9",
        "run": "net.module.so --profile",
        "bundle": "net.module.so -o out",
        "doctor": "",
        "report": log,
        "records show": log,
        "records check": log,
        "records merge": f"{log} -o b.jsonl",
        "records best": f"{log} -o c.jsonl",
    }.items():
        assert main([*title.split(), *arguments.split(), "--json"]) == 0, capsys.readouterr().err
        yield from fields(f"fusetune {title} --json gives ", json.loads(capsys.readouterr().out))
    yield from fields("Module.variants", fusetune.load("net.module.so").variants)


def is_shown(line):
    """Every argument and flag counts. A field or a key does if the user docs name it."""
    is_field = " gives " in line or "[]." in line
    return not is_field or re.findall(r"\w+", line)[-1] in SHOWN


def test_the_public_interface_is_the_pinned_one(capsys):
    today = {*python_interface(), *flags("fusetune", make_parser()), *summaries(capsys)}
    pinned = set(PINNED.read_text().splitlines())
    assert not pinned - today, "programs rely on these"
    new = sorted(filter(is_shown, today - pinned))
    assert not new, "pin these too:\n" + "\n".join(new)
