"""Whisper, T5, BART and Marian as decoders, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from language_models import all_logits, encoder_decoder, fed_in_pieces, source_for, token_ids
from networks import TARGETS, assert_close

import fusetune
from fusetune import FusetuneError
from fusetune.backends.targets import resolve_device
from fusetune.cli.main import main
from fusetune.core.precision import PRECISIONS

CONTEXT, GREEDY = 30, {"max_tokens": 8}
slow = pytest.mark.slow
needs_bfloat16 = pytest.mark.skipif(not resolve_device("cpu", 1).has_bfloat16, reason="no bf16")


def greedy(model, source, count=8, **options):
    """Return the tokens after the first ones, and before any end token."""
    tokens = model.generate(torch.tensor(source), do_sample=False, max_new_tokens=count, **options)
    tokens = tokens[0, model.main_input_name == "input_ids" :].tolist()
    return [each for each in tokens if each != model.generation_config.eos_token_id]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "kind",
    [
        "T5",
        "Bart",
        "Marian",
        "Whisper",
        *(pytest.param(x, marks=slow) for x in ("MT5", "MBart", "Pegasus")),
    ],
)
def test_logits_and_greedy_tokens_are_those_of_transformers(kind, target):
    model, ids = encoder_decoder(kind), token_ids(CONTEXT)
    sources = [source_for(model, length, length) for length in (1, 41, 6)]
    options = {"dim": "source=1..50"} if "T5" in kind else {}
    module = fusetune.build(model, context=CONTEXT, batch=2, target=target, **options)
    decoder = module.instance()
    for source in sources[:2]:
        decoder.encode(source)
        logits, positions = fed_in_pieces(decoder, ids, [1, 3, 1, 24, 1])
        assert_close(logits, all_logits(model, ids, source)[positions])
    expected = [greedy(model, each) for each in sources]
    assert expected[0] != expected[1]
    assert [each.tokens for each in module.generate(sources, **GREEDY)] == expected
    assert [decoder.generate(each, **GREEDY).tokens for each in sources] == expected


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"target": "cuda", "precision": "fp16"}, marks=[pytest.mark.gpu, slow]),
        pytest.param(
            {"target": "cuda", "precision": "bf16", "no_fuse": "all"}, marks=[pytest.mark.gpu, slow]
        ),
        pytest.param({"target": "cpu", "precision": "bf16"}, marks=needs_bfloat16),
        pytest.param(
            {"target": "cpu", "precision": "bf16", "no_fuse": "all"}, marks=[needs_bfloat16, slow]
        ),
    ],
)
def test_a_source_is_kept_in_the_precision(options):
    model, ids = encoder_decoder("Bart", decoder_layers=1), token_ids(4)
    module = fusetune.build(model, context=4, batch=2, dim="source=1..9", **options)
    assert {each.dtype for each in module.state[2:]} == {PRECISIONS[options["precision"]].dtype}
    (first := module.instance()).encode(source := token_ids(7, 1))
    first(ids[:, :3])
    (second := first.fork()).rewind(2)
    assert_close(
        module.step([first, second], ids.T[[3, 1]]), all_logits(model, ids, source)[[3, 1]], 4e-2
    )


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    torch.manual_seed(0)
    model, path = encoder_decoder("Whisper"), tmp_path_factory.mktemp("whisper") / "module.so"
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=3,
        eos_token_id=2,
        pad_token_id=2,
        forced_decoder_ids=[[1, None], [2, 200]],
        lang_to_id={f"<|{code}|>": 190 + n for n, code in enumerate(["en", "de", "fr", "es"])},
        task_to_id={"transcribe": 200, "translate": 201},
        no_timestamps_token_id=202,
        is_multilingual=True,
        suppress_tokens=list(range(4, 100)),
        begin_suppress_tokens=list(range(100, 160)),
    )
    return model, fusetune.build(model, context=CONTEXT, target="cpu", output=path), str(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"language": "fr"}, {"task": "translate"}, {"language": "de", "task": "translate"}],
)
def test_speech_gets_its_forced_and_suppressed_tokens(whisper, options):
    model, module, _ = whisper
    for source in (source_for(model, 0, seed) for seed in range(4)):
        expected = greedy(model, source, **options)
        assert module.generate(source[0].astype(float), **GREEDY, **options).tokens == expected


def test_the_commands_feed_an_encoder(whisper, capsys):
    model, _, path = whisper
    np.savez("in.npz", input_features=(source := source_for(model, 0)))
    options = ["--inputs", "in.npz", "--json"]
    assert not main(
        ["generate", path, *options, "--max-tokens=8", "--temperature=0", "--language=de"]
    )
    assert json.loads(capsys.readouterr().out)["tokens"] == greedy(model, source, language="de")
    assert not main(["run", path, *options])
    np.savez("in.npz", input_features=source, input_ids=(ids := token_ids(3)))
    assert not main(["run", path, *options, "-o", "out.npz"])
    assert_close(np.load("out.npz")["logits"], all_logits(model, ids, source)[-1:])
    for inputs, message in (
        ({"input_ids": ids}, "the encoder needs 'input_features'"),
        ({"input_features": source, "decoder_input_ids": ids}, "this module takes ['input_ids']"),
    ):
        np.savez("in.npz", **inputs)
        assert main(["run", path, "--inputs", "in.npz"])
        assert message in capsys.readouterr().err


def test_a_source_is_read_once_and_all_weights_are_stored_once(whisper):
    model, module, _ = whisper
    layers = {v.entry: {n for k in v.kernels for n in k.layers} for v in module.variants}
    projection = "model.decoder.layers.1.encoder_attn.k_proj"
    assert projection in layers["encode"] and projection not in layers[""]
    stored = [each.sources for each in module._manifest.weights]
    for name, _ in (each for each in model.named_parameters() if each[1].ndim == 2):
        assert sum(name in each for each in stored) == 1, name


def test_bad_sources_are_refused_and_change_nothing(whisper):
    (model, module, _), ids = whisper, token_ids(3)
    decoder, source = module.instance(), source_for(model, 0)
    with pytest.raises(FusetuneError, match=r"call its encode\(source\) first"):
        decoder(ids)
    decoder.encode(source)
    decoder(ids[:, :2])
    for use, message in (
        (lambda: decoder.encode(source[..., 1:]), "was built for"),
        (lambda: decoder.encode(source.astype(float)), "dtype float64"),
        (lambda: decoder.generate("hello"), r"'input_features'.* \(1, 8, 42\), and not text"),
        (lambda: decoder.generate({"audio": source}), "the prompt holds none"),
        (lambda: decoder.generate(source, language="xx"), "no --language 'xx'; it has en, de"),
    ):
        with pytest.raises(FusetuneError, match=message):
            use()
    assert_close(decoder(ids[:, 2:]), all_logits(model, ids, source)[-1:])


def test_a_long_source_padding_and_the_penalties_that_read_it():
    model, source = encoder_decoder("T5", num_layers=1), token_ids(700)
    model.generation_config.update(encoder_repetition_penalty=1.5, no_repeat_ngram_size=2)
    module = fusetune.build(model, context=12, target="cpu")
    assert module.generate(source, **GREEDY).tokens == greedy(model, source)
    padded = {"input_ids": source[:, :30], "attention_mask": np.arange(30)[None] // 21 ^ 1}
    assert module.generate(padded, **GREEDY).tokens == greedy(model, source[:, :21])
    with pytest.raises(FusetuneError, match=r"has 1025 tokens.* source=1..1024"):
        module.generate(token_ids(1025))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Whisper", {"context": 65}, "--context 64 or less"),
        ("Whisper", {"dim": "source=1..9"}, "describe no other"),
        ("Bart", {"dim": "source=1..65"}, "positions for 64 tokens"),
        ("Bart", {"dim": "source=4,8"}, r"by --dim source=1\.\.N"),
        ("M2M100", {}, "takes its tokens' places from its cache"),
    ],
)
def test_what_is_refused(kind, options, message):
    with pytest.raises(FusetuneError, match=message):
        fusetune.build(encoder_decoder(kind), **{"context": 16, **options})


@slow
def test_a_search_finds_no_fault_in_the_kernels_of_any_entry_point():
    model = encoder_decoder("T5", num_layers=1)
    options = {"dim": "source=1..40", "trials": 150, "threads": 2, "log": "log.jsonl"}
    fusetune.tune(model, context=20, batch=16, **options)
    lines = Path("log.jsonl").read_text()
    assert '"failure"' not in lines and "source_attention" in lines and '"apart"' in lines


@pytest.mark.download
def test_t5_small_translates_and_summarises_as_transformers_does():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name := "google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["translate English to German: The old woman lived in a small house by the sea."]
    texts += [f"summarize: {pytest.fixture.__doc__}", "cola sentence: He go home."]
    replies = fusetune.build(f"hf:{name}", context=128, batch=3).generate(
        texts, max_tokens=60, temperature=0
    )
    for text, reply in zip(texts, replies, strict=True):
        assert reply.tokens == greedy(model, [tokenizer(text).input_ids], 60)
        assert reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True)


@pytest.mark.download
def test_whisper_tiny_hears_what_transformers_does():
    """scripts/studies/encoder_decoders.py compares the two on real speech."""
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name := "openai/whisper-tiny")
    sweep = np.sin(np.arange(48_000) ** 1.3 / 200)
    given = transformers.AutoProcessor.from_pretrained(name)(sweep, sampling_rate=16_000)
    reply = fusetune.build(f"hf:{name}", context=448).generate(given, max_tokens=20)
    assert reply.tokens == greedy(model, np.array(given.input_features), 20) != []
