"""Runs torch's own samples of each operator (OpInfo) in float32, and prints docs/torch.md's table.

An operator's samples are built as one model, in which every tensor is an input, and its results are
compared with eager torch's. It exits with 1 if a module is wrong or crashes.
"""

from __future__ import annotations

import argparse
import faulthandler
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

import fusetune
from fusetune.system.host import physical_cores
from harness.opinfo_cases import (
    FIXED,
    KINDS,
    NOT_EAGER,
    RANDOM,
    VARYING,
    Calls,
    choose_samples,
    operators,
)
from harness.stretching import ENDS, Stretched, stretched

_RTOL, _ATOL = 1e-3, 1e-4
_MOST_SECONDS = 600
_HEADINGS = {
    "passed": "pass",
    "helped": "pass, partly in torch",
    "refused": "refused",
    "caught": "stopped by verification",
    "wrong": "silently wrong",
    "crashed": "crash",
}
"""The outcomes, from best to worst. An operator has that of its worst sample."""

Verdict = tuple[str, str]


@dataclass(frozen=True)
class Result:
    operator: str
    kind: str
    samples: int
    outcome: str
    detail: str = ""


def _compare(actual: Sequence[Any], expected: Sequence[Any], *, values: bool = True) -> Verdict:
    try:
        for ours, theirs in zip(actual, expected, strict=True):
            is_float = isinstance(theirs, torch.Tensor) and theirs.is_floating_point()
            rtol, atol = (_RTOL, _ATOL) if is_float else (0, 0)
            pair = (ours, theirs) if values else map(torch.zeros_like, (ours, theirs))
            torch.testing.assert_close(*pair, rtol=rtol, atol=atol, equal_nan=True)
    except (AssertionError, TypeError, ValueError) as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""


def _against_eager(
    actual: Sequence[Any], model: Calls, run: Callable[[Sequence[Any]], list[Any]]
) -> Verdict:
    """Where they differ, it may be torch that has rounded too much. It is then asked in float64."""
    verdict = _compare(actual, expected := run(model.examples()))
    if verdict[0] == "passed":
        return verdict
    with suppress(Exception):
        wide = [x.double() if x.dtype == torch.float32 else x for x in model.examples()]
        exact = [x.to(usual.dtype) for x, usual in zip(run(wide), expected, strict=True)]
        if _compare(actual, exact)[0] == "passed":
            return "passed", "only against float64"
    return verdict


def _build(model: Calls, kind: str, log: Path) -> Verdict:
    try:
        module = fusetune.build(model, model.examples(), target="cpu", threads=1, log=log)
        names = (spec.name for spec in module.inputs)
        outputs = module.run(dict(zip(names, model.examples(), strict=True)))
    except fusetune.FusetuneError as error:
        return "caught" if "disagrees with" in str(error) else "refused", str(error)
    return _against_eager(list(outputs.values()), model, lambda inputs: model(*inputs))


def _build_over_a_range(end: str, model: Calls, kind: str, log: Path) -> Verdict:
    def tensors(own: Stretched, further: int) -> list[torch.Tensor]:
        return [torch.tensor(each) for each in own.at(further).values()]

    inputs = {f"tensors_{i}": each.numpy() for i, each in enumerate(model.examples())}
    if (own := stretched(inputs, end, lambda *at: model(*tensors(*at)))) is None:
        return "left out", ""
    shapes = [
        f"{name}={','.join(map(str, own.shape(name)))}" for name in inputs if inputs[name].ndim
    ]
    try:
        module = fusetune.build(
            model, model.examples(), input=shapes, dim=own.dim, target="cpu", threads=1, log=log
        )
        outputs = module.run(dict(zip(inputs, tensors(own, 5), strict=True)))
    except fusetune.FusetuneError as error:
        return "caught" if "disagrees with" in str(error) else "refused", str(error)
    return _compare(list(outputs.values()), model(*tensors(own, 5)))


def _compile(model: Calls, kind: str, log: Path) -> Verdict:
    """What a call leaves in its inputs is compared too. Of random results, only the shapes are."""
    torch.compiler.reset()
    options: dict[str, Any] = {"threads": 1, "log": log}
    inputs = model.examples()
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = torch.compile(model, backend="fusetune", options=options)(*inputs)
    if kind == RANDOM:
        verdict = _compare(actual, model(*model.examples()), values=False)
    else:
        verdict = _against_eager([*actual, *inputs], model, lambda own: [*model(*own), *own])
    said = [str(each.message) for each in caught or () if "in torch" in str(each.message)]
    return ("helped", said[0]) if said and verdict[0] == "passed" else verdict


def judge(name: str, *, count: int, through_compile: bool, end: str | None = None) -> Result:
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    try:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            kind, samples = choose_samples(name, count)
            if kind == NOT_EAGER or not (through_compile or kind in (FIXED, VARYING)):
                return Result(name, kind, 0, "left out")
            (log := Path(folder, "empty.jsonl")).touch()

            def attempt(model: Calls) -> Verdict:
                try:
                    if end:
                        return _build_over_a_range(end, model, kind, log)
                    return (_compile if through_compile else _build)(model, kind, log)
                except Exception as error:
                    return "crashed", repr(error)[:2000]

            verdicts = [attempt(Calls(samples))]
            # One sample's refusal must not hide another's wrong result.
            if verdicts[0][0] == "refused" and len(samples) > 1:
                verdicts += [attempt(Calls([each])) for each in samples]
            # Dynamo can fail on a frame that meets several shapes, before any back end is called.
            elif verdicts[0][1].startswith("TorchRuntimeError"):
                verdicts = [attempt(Calls([each])) for each in samples]
    finally:
        faulthandler.cancel_dump_traceback_later()
    if not (verdicts := [each for each in verdicts if each[0] != "left out"]):
        return Result(name, kind, 0, "left out")
    worst = max(verdicts, key=lambda verdict: list(_HEADINGS).index(verdict[0]))
    return Result(name, kind, len(samples), *worst)


def _in_a_worker(run: Callable[[str], Result], names: Iterator[str]) -> list[Result]:
    """Work through `names`, which other threads share. A worker that dies is replaced."""
    start = partial(ProcessPoolExecutor, 1, get_context("spawn"))
    worker, results = start(), []
    for name in names:
        try:
            results.append(worker.submit(run, name).result())
        except BrokenProcessPool:
            results.append(Result(name, FIXED, 0, "crashed", "the process died, or hung"))
            worker = start()
        detail = " ".join(results[-1].detail.split())[:400]
        print(f"{name}: {results[-1].outcome} {detail}", file=sys.stderr, flush=True)
    worker.shutdown()
    return results


def table(results: Sequence[Result], count: int, through_compile: bool) -> str:
    shown = [each for each in _HEADINGS if through_compile or each != "helped"]
    rows = [["operators", "count", "samples", *map(_HEADINGS.get, shown)]]
    rows.append(["---"] * len(rows[0]))
    for kind in KINDS:
        own = [each for each in results if each.kind == kind]
        own = [each for each in own if each.samples] or own
        counts = Counter(each.outcome for each in own)
        cells = [str(counts[outcome]) for outcome in shown]
        cells[0] += f" ({counts['passed'] / max(len(own), 1):.1%})"
        if counts["left out"]:
            cells = ["left out", *[""] * (len(shown) - 1)]
        rows += [[kind, str(len(own)), str(sum(r.samples for r in own)), *cells]] * bool(own)
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    lines += ["", f"Each operator has up to {count} of its samples."]
    for outcome in list(_HEADINGS)[2:]:
        if names := sorted(each.operator for each in results if each.outcome == outcome):
            lines += ["", f"{_HEADINGS[outcome].capitalize()}: {', '.join(names)}."]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="a name, or as in 'fft.*'")
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="for each operator")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth operator")
    parser.add_argument("--start", type=int, default=0, metavar="N", help="skip the first N")
    parser.add_argument("--compile", action="store_true", help="go through torch.compile")
    parser.add_argument("--range", choices=ENDS, help="make a range of one length of each model")
    parser.add_argument("--workers", type=int, default=physical_cores(), metavar="N")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each outcome there too")
    options = parser.parse_args()
    if min(options.samples, options.every, options.workers) < 1:
        parser.error("--samples, --every and --workers must be at least 1")
    patterns = options.operators or ["*"]
    names = [name for name in operators() if any(fnmatchcase(name, each) for each in patterns)]
    if not (names := names[options.start :: options.every]):
        parser.error(f"torch has no samples in float32 for {', '.join(patterns)}")
    run = partial(judge, count=options.samples, through_compile=options.compile, end=options.range)
    left = iter(names)
    with ThreadPoolExecutor(options.workers) as threads:
        shares = list(threads.map(partial(_in_a_worker, run), [left] * options.workers))
    results = [each for share in shares for each in share]
    if options.json:
        options.json.write_text(json.dumps(list(map(asdict, results)), indent=1))
    print(table(results, options.samples, options.compile))
    failures = ("wrong", "crashed", *(("refused", "caught") if options.compile else ()))
    return int(any(each.outcome in failures for each in results))


if __name__ == "__main__":
    sys.exit(main())
