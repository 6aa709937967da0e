"""Measures a Llama as a decoder beside llama.cpp, with the same bits a weight.

    python scripts/study.py decoding speed --llama-cpp build/bin --threads 2 --budget 1m
    python scripts/study.py decoding steps --llama-cpp build/bin --threads 2 --budget 1m
    python scripts/study.py decoding perplexity --llama-cpp build/bin

Build llama.cpp for this processor (GGML_NATIVE): a packaged one may use only SSE3. Modules and
GGUF files are kept in --folder, and used again.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import fusetune
from fusetune.backends.cpu.backend import CpuBackend
from fusetune.backends.cpu.rates import billions_a_second, peak_loop, reading_loop
from fusetune.core.arrays import Array
from harness.gguf_files import write_gguf
from harness.llama_cpp import LlamaCpp
from harness.turns import one_cpu_per_core

_PEERS = {"bf16": ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}
_CONTEXT, _PROMPT, _TOKENS, _LATE, _LATE_TOKENS = 2048, 512, 128, 2000, 24
_LENGTHS, _STEPS = range(8, 129, 8), 32
"""Of the conversations in a step, at first. The peer's all have the mean of those."""


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._peer = options, LlamaCpp(options.llama_cpp)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(options.model).float()
        options.folder.mkdir(parents=True, exist_ok=True)
        if not (floats := options.folder / "F32.gguf").exists():
            write_gguf(self._model, self._tokenizer, floats)
        self._files = {
            s: [self._peer.quantized(floats, k) for k in own] for s, own in _PEERS.items()
        }

    def _module(self, scheme: str) -> tuple[fusetune.Module, int]:
        """Return it with its size."""
        options = self._options
        if not (path := options.folder / f"{scheme}-{options.threads}.so").exists():
            make: Any = (
                partial(fusetune.tune, budget=options.budget) if options.budget else fusetune.build
            )
            own = {"quantize": scheme, "threads": options.threads, "log": options.log}
            make(f"hf:{options.model}", context=_CONTEXT, batch=len(_LENGTHS), output=path, **own)
        return fusetune.load(path), path.stat().st_size

    def speed(self, scheme: str) -> str:
        """The two take turns. The peer has its fastest file and kind of attention."""
        threads, (module, size) = self._options.threads, self._module(scheme)
        os.sched_setaffinity(0, one_cpu_per_core()[:threads])
        decoder, rng = module.instance(), np.random.default_rng(0)
        ids = rng.integers(self._model.config.vocab_size, size=(1, _CONTEXT))

        def ours(length: int, calls: int) -> float:
            decoder.reset()
            return length * calls / _seconds(decoder, ids[:, :length], calls)

        def theirs(prompt: int, tokens: int) -> Callable[[], float]:
            ways = product(self._files[scheme], [threads], [False, True], [prompt], [tokens])
            return max((partial(self._peer.rate, *each) for each in ways), key=lambda run: run())

        backend = CpuBackend(CpuBackend.default_device(threads))
        turns: list[Callable[[], float]] = [partial(ours, 1, _TOKENS), theirs(0, _TOKENS)]
        turns += [partial(billions_a_second, *reading_loop(backend))]
        turns += [partial(ours, _PROMPT, 1), theirs(_PROMPT, 0)]
        turns += [partial(billions_a_second, *peak_loop(backend))]
        ours(_PROMPT, 1)
        rounds = np.array([[turn() for turn in turns] for _ in range(self._options.rounds)]).T
        tokens, their_tokens, bandwidth, prompt, their_prompt, peak = rounds
        config, body = self._model.config, self._model.num_parameters(exclude_embeddings=True)
        layers, head = config.num_hidden_layers, config.head_dim
        token_bytes = 8 * layers * config.num_key_value_heads * head
        flops = 2 * body + 2 * layers * config.num_attention_heads * head * _PROMPT
        read = size + token_bytes * _TOKENS / 2
        extra = self._late_seconds(module, ids)
        return (
            f"a token: {_versus(tokens, their_tokens)}, "
            f"{np.median(tokens * read / bandwidth) / 1e9:.0%} of {np.median(bandwidth):.1f} GB/s\n"
            f"  a prompt: {_versus(prompt, their_prompt)}, "
            f"{np.median(prompt * flops / peak) / 1e9:.0%} of {np.median(peak):.0f} GFLOP/s\n"
            f"  at position {_LATE}: {1e3 * extra:.2f} ms more, and reading the cache would take "
            f"{_LATE * token_bytes / np.median(bandwidth) / 1e6:.2f}"
        )

    def steps(self, scheme: str) -> str:
        """The peer has its fastest file and kind of attention."""
        threads, (module, _), count = self._options.threads, self._module(scheme), len(_LENGTHS)
        os.sched_setaffinity(0, one_cpu_per_core()[:threads])
        instances, rng = [module.instance() for _ in _LENGTHS], np.random.default_rng(0)
        ids = rng.integers(self._model.config.vocab_size, size=(count, max(_LENGTHS)))
        for instance, row, length in zip(instances, ids, _LENGTHS, strict=True):
            instance(row[None, :length])

        def singly(tokens: Array) -> Array:
            return np.vstack([each(x[None]) for each, x in zip(instances, tokens, strict=True)])

        def timed(step: Callable[[Array], Array]) -> tuple[float, Array]:
            start = time.perf_counter()
            *_, logits = (step(ids[:, [number]]) for number in range(_STEPS))
            seconds = (time.perf_counter() - start) / _STEPS
            for each in instances:
                each.rewind(_STEPS)
            return seconds, logits

        sizes = [count], [sum(_LENGTHS) // count], [_STEPS]
        ways = product(self._files[scheme], [threads], [False, True], *sizes)
        peer = min((partial(self._peer.step_seconds, *x) for x in ways), key=lambda run: run())
        rounds = []
        for _ in range(self._options.rounds):
            together, logits = timed(partial(module.step, instances))
            apart, alone = timed(singly)
            rounds.append((together, apart, peer()))
        ours, single, theirs = 1e3 * np.array(rounds).T
        error = (np.linalg.norm(logits - alone, axis=1) / np.linalg.norm(alone, axis=1)).max()
        return (
            f"a step of {count}: {np.median(ours):.1f} ms; one by one {np.median(single):.1f}, "
            f"{np.median(single / ours):.2f}×; llama.cpp {np.median(theirs):.1f}, "
            f"{np.median(theirs / ours):.2f}×; logits within {error:.0e} of those alone"
        )

    def _late_seconds(self, module: fusetune.Module, ids: Array) -> float:
        """Return how much longer a token takes there than at the start."""
        early, late = module.instance(), module.instance()
        late(ids[:, : _LATE - _LATE_TOKENS // 2])
        one = partial(_seconds, ids=ids[:, :1], calls=1)
        return float(np.median([one(late) - one(early) for _ in range(_LATE_TOKENS)]))

    def perplexity(self, scheme: str) -> str:
        """As in llama.cpp, the first half of each chunk is only context."""
        (module, size), half = self._module(scheme), _PROMPT // 2
        decoder, chunks = module.instance(), self._chunks()

        def logits(chunk: Array) -> Array:
            decoder.reset()
            return np.vstack(
                [decoder(each[None]) for each in np.split(chunk[:-1], range(half + 1, _PROMPT - 1))]
            )

        file = self._files[scheme][0]
        theirs = self._peer.perplexity(file, self._text(), _PROMPT, len(chunks))
        return (
            f"{_perplexity(chunks, logits):.3f} in {size / 1e6:.1f} MB, and {file.stem} "
            f"{theirs:.3f} in {file.stat().st_size / 1e6:.1f} MB"
        )

    def original_perplexity(self) -> float:
        with torch.no_grad():
            return _perplexity(
                self._chunks(),
                lambda ids: (
                    self._model(torch.tensor(ids[None])).logits[0, _PROMPT // 2 : -1].numpy()
                ),
            )

    def _text(self) -> Path:
        if (path := self._options.text) is None:
            (path := self._options.folder / "text.txt").write_text("\n".join(topics.values()))
        return Path(path)

    def _chunks(self) -> Array:
        ids = self._tokenizer(self._text().read_text(), verbose=False).input_ids
        count = min(self._options.chunks, len(ids) // _PROMPT)
        return np.reshape(ids[: count * _PROMPT], (count, _PROMPT))


def _seconds(decoder: fusetune.Module, ids: Array, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        decoder(ids)
    return time.perf_counter() - start


def _versus(ours: Array, theirs: Array) -> str:
    low, ratio, high = np.quantile(ours / theirs, [0.25, 0.5, 0.75])
    rates = f"{np.median(ours):.0f} against {np.median(theirs):.0f} tokens/s"
    return f"{rates}, {ratio:.2f}× (quartiles {low:.2f} to {high:.2f})"


def _perplexity(chunks: Array, logits: Callable[[Array], Array]) -> float:
    pairs = ((torch.tensor(logits(c)), torch.tensor(c[_PROMPT // 2 + 1 :])) for c in chunks)
    return float(np.exp(np.mean([torch.nn.functional.cross_entropy(*each) for each in pairs])))


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", choices=["speed", "steps", "perplexity"])
    add("--llama-cpp", type=Path, required=True, metavar="DIR", help="the folder of its programs")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--quantize", nargs="+", choices=_PEERS, default=[*_PEERS])
    add("--folder", type=Path, default=Path("build/decoding"))
    add("--threads", type=int, default=1)
    add("--budget", help="for the search of each module (default: no search)")
    add("--log", help="the record log (default: fusetune's own)")
    add("--rounds", type=int, default=7)
    add("--text", type=Path, help="for perplexity (default: Python's language reference)")
    add("--chunks", type=int, default=16, help=f"of {_PROMPT} tokens of that text")
    options = parser.parse_args()
    study = Study(options)
    if options.what == "perplexity":
        print(f"transformers in float32: {study.original_perplexity():.3f}", flush=True)
    for scheme in options.quantize:
        print(f"{scheme}\n  {getattr(study, options.what)(scheme)}", flush=True)
