"""Times greedy generation from end to end, beside ONNX Runtime and CTranslate2.

    optimum-cli export onnx -m google-t5/t5-small --no-post-process peers/onnx
    ct2-transformers-converter --model google-t5/t5-small --output_dir peers/ctranslate2
    python scripts/study.py encoder_decoders google-t5/t5-small --peers peers --budget 1m

For Whisper, give --clips: English speech, as WAV files of 16 kHz. A model of text translates two
passages of Python's language reference, and summarises two. Modules are kept in --peers.
"""

from __future__ import annotations

import argparse
import os
import time
import wave
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import fusetune
from fusetune.core.arrays import Array
from harness.generators import GENERATORS, MOST_TOKENS, Generate, Setting
from harness.turns import in_processes, one_cpu_per_core

_PRECISIONS = {
    "fp32": {},
    "int8": {"quantize": "int8"},
    "int8+int16": {"quantize": "int8", "precision": "int16"},
    "int8+bf16": {"quantize": "int8", "precision": "bf16"},
}
_PASSAGES = (
    ("translate English to German", "pass", 25),
    ("translate English to French", "truth", 45),
    ("summarize", "naming", 150),
    ("summarize", "exceptions", 330),
)


def _sources(options: argparse.Namespace) -> Iterator[Array]:
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(options.model)
    for path in options.clips:
        with wave.open(path) as clip:
            samples = np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 2**15
        yield processor(samples, sampling_rate=16_000, return_tensors="np").input_features
    for task, topic, count in () if options.clips else _PASSAGES:
        prose = [word for word in topics[topic].split() if word.strip(".,").isalpha()]
        yield processor(f"{task}: {' '.join(prose[:count])}", return_tensors="np").input_ids


def _reference(options: argparse.Namespace, sources: Sequence[Array]) -> tuple[Setting, list[Any]]:
    """Return what the engines need to know, and the tokens of transformers."""
    import torch
    import transformers

    auto = "AutoModelForSpeechSeq2Seq" if options.clips else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, auto).from_pretrained(options.model)
    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(options.model),
        model.generation_config,
    )
    opening, own = [config.decoder_start_token_id], {"language": "en"} if options.clips else {}
    if options.clips:
        opening += config.lang_to_id["<|en|>"], config.task_to_id["transcribe"]
        opening.append(config.no_timestamps_token_id)
    replies = (model.generate(torch.tensor(x), max_new_tokens=MOST_TOKENS, **own) for x in sources)
    unspoken = {*opening, config.eos_token_id}
    setting = Setting(
        options.peers / f"{options.precision}-{options.threads}.so",
        options.peers / "onnx",
        options.peers / "ctranslate2",
        options.threads,
        options.precision.partition("+")[0],
        opening,
        config.eos_token_id,
        config.suppress_tokens or (),
        config.begin_suppress_tokens or (),
        tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
    )
    return setting, [[n for n in each[0].tolist() if n not in unspoken] for each in replies]


def _start(setting: Setting, engine: str) -> tuple[Generate]:
    os.sched_setaffinity(0, one_cpu_per_core()[: setting.threads])
    return (GENERATORS[engine](setting),)


def _timed(source: Array, generate: Generate) -> tuple[float, list[int]]:
    start = time.perf_counter()
    tokens = generate(source)
    return 1e3 * (time.perf_counter() - start), tokens


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="its name on the hub")
    add("--peers", type=Path, required=True, metavar="DIR", help="it has onnx and ctranslate2")
    add("--clips", nargs="+", default=[], metavar="FILE.wav")
    add("--precision", choices=_PRECISIONS, default="fp32", help="the peers get what precedes a +")
    add("--threads", type=int, default=1)
    add("--budget", help="for the search (default: no search)")
    add("--log", help="the record log (default: fusetune's own)")
    add("--rounds", type=int, default=5)
    options = parser.parse_args()
    sources = list(_sources(options))
    setting, expected = _reference(options, sources)
    if not setting.module.exists():
        make: Any = (
            partial(fusetune.tune, budget=options.budget) if options.budget else fusetune.build
        )
        own = {**_PRECISIONS[options.precision], "log": options.log}
        make(
            f"hf:{options.model}",
            context=256,
            threads=options.threads,
            output=setting.module,
            **own,
        )
    gains = []
    with in_processes({name: partial(_start, setting, name) for name in GENERATORS}) as in_turn:
        for source, tokens in zip(sources, expected, strict=True):
            first, *rounds = (in_turn(partial(_timed, source)) for _ in range(1 + options.rounds))
            ms = {name: np.array([each[name][0] for each in rounds]) for name in GENERATORS}
            gains.append(min(np.median(ms[name] / ms["fusetune"]) for name in [*GENERATORS][1:]))
            said = {name: first[name][1] for name in GENERATORS}
            listed = ", ".join(
                f"{name} {np.median(ms[name]):.0f} ms"
                + f" (other tokens, {len(own)})" * (own != tokens)
                for name, own in said.items()
            )
            print(
                f"{source.shape[-1]} in, {len(tokens)} out: {listed}; {gains[-1]:.2f}×", flush=True
            )
    print(f"{np.exp(np.mean(np.log(gains))):.2f}× the faster peer, in the geometric mean")
