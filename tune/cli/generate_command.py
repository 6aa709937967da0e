"""`fusetune generate`."""

from __future__ import annotations

import json
import os
import sys
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, TextIO

from fusetune.core.errors import FusetuneError, UsageError
from fusetune.formats.npz import read_npz
from fusetune.text.generate import Generated
from fusetune.text.request import USUAL

_STOPS = {"end": "", "max-tokens": "; stopped at --max-tokens", "context": "; the context is full"}


class _Given(Action):
    """Notes that the user gave the value, which then comes before the model's own."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, *_: Any) -> None:
        setattr(options, self.dest, value)
        options.given = {*options.given, self.dest}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("module", metavar="MODULE", help="a file that tune or build wrote with --context")
    add(
        "--prompt",
        metavar="TEXT",
        help="a message, or text to go on from (default: chat, a line a turn)",
    )
    add("--inputs", metavar="IN.npz", help="an encoder's input, in the prompt's place")
    add("--language", metavar="CODE", help="of speech, such as en (default: the model detects it)")
    add("--task", metavar="NAME", help="for speech: transcribe (the default), or translate")
    add("--system", metavar="TEXT", help="a system message (default: the template's own)")
    add("--raw", action="store_true", help="go on from the prompt, with no chat template")
    for flag, metavar, kind, text in (
        ("--max-tokens", "N", int, "the most"),
        ("--temperature", "T", float, "0 is greedy"),
        ("--top-p", "P", float, "probability kept"),
        ("--top-k", "K", int, "tokens kept; 0 is all"),
        ("--repetition-penalty", "R", float, "divides the logits of earlier tokens"),
    ):
        usual = USUAL[flag[2:].replace("-", "_")]
        text += f" (default: the model's own, or else {usual})"
        add(flag, metavar=metavar, type=kind, default=usual, action=_Given, help=text)
    add("--seed", metavar="N", type=int, help="of the sampling (default: a new one each time)")
    add("--threads", metavar="N", type=int, help="CPU threads (default: as it was built)")
    add("--device", metavar="cuda:N", help="the GPU to run on (default: cuda:0)")
    parser.set_defaults(execute=_execute, given=())


def _execute(options: Namespace) -> str:
    from fusetune.runtime.module_file import load

    module = load(options.module, threads=options.threads, device=options.device)
    if module.decoder is None:
        raise FusetuneError(f"{options.module} is not a decoder; build the model with --context N")
    if options.inputs and options.prompt is not None:
        raise UsageError("give --prompt or --inputs, and not both")
    names = *options.given, "seed", "system", "raw", "language", "task"
    given = {name: getattr(options, name) for name in names}
    instance, messages = module.instance(), []

    def answer(prompt: Any) -> Generated:
        stream = instance.stream(prompt, **given)
        for piece in () if options.json else stream:
            _show(options.stdout, piece)
        return stream.finish()

    if options.inputs:
        return _report(answer(read_npz(options.inputs)), options.json)
    if options.prompt is not None:
        return _report(answer(options.prompt), options.json)
    for line in _lines():
        messages.append({"role": "user", "content": line})
        # An encoder takes each line by itself.
        reply = answer(line if module.decoder.source else messages)
        messages.append({"role": "assistant", "content": reply.text})
        _show(options.stdout, f"{_report(reply, True) if options.json else ''}\n")
    return ""


def _lines() -> Iterator[str]:
    """Give the user's messages, until their input ends."""
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _report(result: Generated, as_json: bool) -> str:
    if as_json:
        return json.dumps(asdict(result))
    rate = f" at {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
    return (
        f"\n\n{len(result.tokens)} tokens{rate}, after a prompt of {result.prompt_tokens} at "
        f"{result.prompt_tokens_per_second:.0f} tokens/s{_STOPS[result.stop]}"
    )


def _show(stream: TextIO, text: str) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would try the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(0)
