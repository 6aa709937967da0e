"""Greedy generation by an encoder-decoder, in fusetune and in its peers.

Each engine takes a source and the reply's first tokens, and returns the others.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fusetune
from fusetune.core.arrays import Array

Generate = Callable[[Array], list[int]]
MOST_TOKENS = 100


@dataclass(frozen=True)
class Setting:
    """`opening` has the reply's first tokens. `words` spells each token, as CTranslate2 needs."""

    module: Path
    onnx: Path
    ctranslate2: Path
    threads: int
    precision: str
    opening: Sequence[int]
    end: int
    suppressed: Sequence[int]
    suppressed_first: Sequence[int]
    words: Sequence[str]

    @property
    def is_speech(self) -> bool:
        return len(self.opening) > 1


def _fusetune(setting: Setting) -> Generate:
    module, options = fusetune.load(setting.module), {"language": "en"} if setting.is_speech else {}
    return lambda x: module.generate(x, max_tokens=MOST_TOKENS, temperature=0, **options).tokens


def _session(setting: Setting, name: str, spins: bool) -> Any:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    path, options = setting.onnx / f"{name}.onnx", onnxruntime.SessionOptions()
    if setting.precision == "int8":
        source, path = path, path.with_stem(f"{name}_int8")
        if not path.exists():
            quantize_dynamic(source, path, op_types_to_quantize=["MatMul"])
    options.intra_op_num_threads = setting.threads
    if not spins:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def _onnxruntime(setting: Setting, *, spins: bool = True) -> Generate:
    """The files are Optimum's, and the loop has nothing but NumPy around them.

    By default, the threads of its three sessions spin on each other's cores.
    """

    def runner(name: str) -> Callable[[dict[str, Array]], None]:
        session = _session(setting, name, spins)
        inputs = [each.name for each in session.get_inputs()]
        outputs = [
            each.name.replace("present", "past_key_values") for each in session.get_outputs()
        ]
        return lambda known: known.update(
            zip(outputs, session.run(None, {n: known[n] for n in inputs}), strict=True)
        )

    encode, first, later = map(
        runner, ("encoder_model", "decoder_model", "decoder_with_past_model")
    )

    def generate(source: Array) -> list[int]:
        known = dict.fromkeys(["input_features", "input_ids"], source)
        known |= dict.fromkeys(["attention_mask", "encoder_attention_mask"], np.ones_like(source))
        encode(known)
        known["encoder_hidden_states"] = known["last_hidden_state"]
        tokens, known["input_ids"] = list[int](), np.array([setting.opening])
        while len(tokens) < MOST_TOKENS:
            known["cache_position"] = np.array([len(setting.opening) + len(tokens) - 1])
            (later if tokens else first)(known)
            logits = known["logits"][0, -1]
            logits[[*setting.suppressed, *(() if tokens else setting.suppressed_first)]] = -np.inf
            if (token := int(logits.argmax())) == setting.end:
                break
            tokens.append(token)
            known["input_ids"] = np.array([[token]])
        return tokens

    return generate


def _ctranslate2(setting: Setting) -> Generate:
    library, opening = importlib.import_module("ctranslate2"), list(setting.opening)
    kind = library.models.Whisper if setting.is_speech else library.Translator
    precision = "int8" if setting.precision == "int8" else "float32"
    model = kind(str(setting.ctranslate2), compute_type=precision, intra_threads=setting.threads)
    numbers = {word: number for number, word in enumerate(setting.words)}

    def transcribe(source: Array) -> list[int]:
        features = library.StorageView.from_array(source)
        (result,) = model.generate(features, [opening], beam_size=1, max_length=2 * MOST_TOKENS)
        return list(result.sequences_ids[0])

    def translate(source: Array) -> list[int]:
        words = [[setting.words[each] for each in source[0]]]
        (result,) = model.translate_batch(words, beam_size=1, max_decoding_length=MOST_TOKENS)
        return [numbers[each] for each in result.hypotheses[0]]

    return transcribe if setting.is_speech else translate


GENERATORS: dict[str, Callable[[Setting], Generate]] = {
    "fusetune": _fusetune,
    "onnxruntime": _onnxruntime,
    "the same with no spinning": partial(_onnxruntime, spins=False),
    "ctranslate2": _ctranslate2,
}
