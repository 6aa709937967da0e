"""`fusetune generate`."""

from __future__ import annotations

import json
import math
import os
import sys
import warnings
from argparse import Action, ArgumentParser, Namespace
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TextIO

import numpy as np

from fusetune.core.errors import FusetuneError, UsageError
from fusetune.formats.generation import Generation

_STOPS = {"end": "", "max-tokens": "; stopped at --max-tokens", "context": "; the context is full"}
_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0}
_USUAL = {**_SAMPLING, "max_tokens": 256, "repetition_penalty": 1}


class _Given(Action):
    """Notes that the user gave the value, which then comes before the model's own."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, *_: Any) -> None:
        setattr(options, self.dest, value)
        options.given = {*options.given, self.dest}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("module", metavar="MODULE", help="a file that tune or build wrote with --context")
    add("--prompt", metavar="TEXT", required=True, help="the user's message, or text to go on from")
    add("--system", metavar="TEXT", help="a system message (default: the template's own)")
    add("--raw", action="store_true", help="go on from the prompt, with no chat template")
    for flag, metavar, kind, text in (
        ("--max-tokens", "N", int, "the most"),
        ("--temperature", "T", float, "0 is greedy"),
        ("--top-p", "P", float, "probability kept"),
        ("--top-k", "K", int, "tokens kept; 0 is all"),
        ("--repetition-penalty", "R", float, "divides the logits of earlier tokens"),
    ):
        usual = _USUAL[flag[2:].replace("-", "_")]
        text += f" (default: the model's own, or else {usual})"
        add(flag, metavar=metavar, type=kind, default=usual, action=_Given, help=text)
    add("--seed", metavar="N", type=int, help="of the sampling (default: a new one each time)")
    add("--threads", metavar="N", type=int, help="CPU threads (default: as it was built)")
    add("--device", metavar="cuda:N", help="the GPU to run on (default: cuda:0)")
    parser.set_defaults(execute=_execute, given=())


def _execute(options: Namespace) -> str:
    from fusetune.runtime.module import load
    from fusetune.text.generate import generate
    from fusetune.text.prompts import Prompts
    from fusetune.text.sampling import Sampling

    if options.max_tokens < 1 or (options.seed or 0) < 0:
        raise UsageError("--max-tokens must be at least 1, and --seed at least 0")
    if not 0 < options.repetition_penalty < math.inf:
        raise UsageError(f"--repetition-penalty must be above 0, not {options.repetition_penalty}")
    module = load(options.module, threads=options.threads, device=options.device)
    if module.decoder is None:
        raise FusetuneError(f"{options.module} is not a decoder; build the model with --context N")
    prompts, settings = Prompts(module.decoder), module.decoder.generation
    given = {name: getattr(options, name) for name in _SAMPLING if name in options.given}
    sampling = Sampling.chosen(given, settings, _SAMPLING)
    if "repetition_penalty" in options.given:
        settings = replace(settings, repetition_penalty=options.repetition_penalty)
    if settings.not_followed:
        warnings.warn(
            f"the model's generation_config has {', '.join(settings.not_followed)}, which this "
            "command does not follow: it picks one token at a time, from the model's own logits",
            stacklevel=1,
        )
    is_chat = prompts.has_chat_template and not options.raw
    if options.system is not None and not is_chat:
        raise UsageError("--system needs a chat template; this model has none, or --raw was given")
    ids = prompts.chat(options.prompt, options.system) if is_chat else prompts.plain(options.prompt)
    result = generate(
        module,
        prompts.tokenizer,
        ids,
        settings,
        sampling,
        _most_tokens(options, settings, len(ids)),
        np.random.default_rng(options.seed),
        (lambda _: None) if options.json else partial(_show, options.stdout),
    )
    if options.json:
        return json.dumps(asdict(result))
    rate = f" at {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
    return (
        f"\n\n{len(result.tokens)} tokens{rate}, after a prompt of {result.prompt_tokens} at "
        f"{result.prompt_tokens_per_second:.0f} tokens/s{_STOPS[result.stop]}"
    )


def _most_tokens(options: Namespace, settings: Generation, prompt: int) -> int:
    """A `max_length` counts the prompt too, and says nothing about one that is longer."""
    own = settings.max_new_tokens or (settings.max_length or 0) - prompt
    return own if own > 0 and "max_tokens" not in options.given else int(options.max_tokens)


def _show(stream: TextIO, text: str) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would try the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(0)
