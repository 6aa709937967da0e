"""Language models as decoders, against transformers."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from cuda_streams import needs_emulator, traced
from language_models import VOCABULARY, all_logits, fed_in_pieces, language_model, token_ids
from networks import TARGETS, assert_close
from torch import nn

import fusetune
from fusetune import FusetuneError
from fusetune.backends.targets import resolve_device
from fusetune.core.matrix import Rounded
from fusetune.core.words import FORMS
from fusetune.schedules.cpu.templates import cached_attention
from fusetune.schedules.registry import TEMPLATES

CONTEXT, PIECES = 70, [7, 1, 1, 33, 2, 1, 24, 1]
slow, gpu = pytest.mark.slow, pytest.mark.gpu


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    model, log = language_model(tie_word_embeddings=True), tmp_path_factory.mktemp("log") / "log"
    log.touch()
    return model, fusetune.build(model, context=CONTEXT, threads=2, log=log)


def rounded(model, scheme):
    """Return a copy with the weights that a module of this scheme stands for."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            is_head = weight is model.lm_head.weight and scheme == "int4"
            columns = weight.T if ".c_" in name else weight
            form = FORMS["int8" if is_head else scheme]
            columns.copy_(torch.tensor(Rounded(name, columns.numpy(), form).values()))
    return model


def test_uneven_pieces_give_the_logits_of_one_pass(llama):
    (model, module), ids = llama, token_ids(CONTEXT)
    logits, positions = fed_in_pieces(module.instance(), ids, PIECES)
    assert_close(logits, all_logits(model, ids)[positions])
    assert_close(module.instance()(ids), all_logits(model, ids)[-1:])


def test_a_layer_is_five_kernels_and_each_matrix_is_stored_once(llama):
    model, module = llama
    for variant in module.variants:
        own = [k for k in variant.kernels if "packed" in k.template or "attention" in k.template]
        assert len(own) == 5 * 2 + 1 and len(variant.kernels) <= len(own) + 12
    stored = [each.sources for each in module._manifest.weights]
    for name, _ in (each for each in model.named_parameters() if each[1].ndim == 2):
        assert sum(name in each for each in stored) == 1


@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("GPT2", "int8", {"threads": 1}),
        ("Qwen2", "int4", {"threads": 2}),
        ("GptOss", None, {"threads": 1}),
        pytest.param("Mixtral", None, {"threads": 2}, marks=slow),
        pytest.param("Qwen3", "bf16", {"threads": 1}, marks=slow),
        pytest.param("Mistral", "int4", {"threads": 1, "no_fuse": "all"}, marks=slow),
        pytest.param("Qwen2", "int4", {"target": "cuda"}, marks=gpu),
        pytest.param("Llama", None, {"target": "cuda"}, marks=gpu),
        pytest.param("Qwen3", "int8", {"target": "cuda"}, marks=[gpu, slow]),
        pytest.param("GPT2", "bf16", {"target": "cuda", "precision": "fp16"}, marks=[gpu, slow]),
    ],
)
def test_each_family_and_form_matches_transformers_with_the_same_weights(kind, scheme, options):
    model, ids = language_model(kind), token_ids(CONTEXT)
    before = copy.deepcopy(model.state_dict())
    module = fusetune.build(model, context=CONTEXT, quantize=scheme, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    logits, positions = fed_in_pieces(module.instance(), ids, PIECES)
    expected = all_logits(rounded(model, scheme) if scheme else model, ids)[positions]
    assert_close(logits, expected, 1e-2 if "precision" in options else 5e-4)


def test_weights_are_stored_in_16_bits_where_that_loses_nothing():
    model, ids = language_model(num_hidden_layers=1), token_ids(5)
    mlp = model.model.layers[0].mlp
    mlp.down_proj.bfloat16().float()
    for each in (model.lm_head, model.model.embed_tokens, mlp.up_proj):
        each.weight[::2] *= 1e-4
        each.half().float()
    model.lm_head.weight[-1, -1] += 1e-6
    module = fusetune.build(model, context=5)
    words = {name: np.prod(x.shape) for x in module._manifest.weights for name in x.sources}
    assert words["lm_head.weight"] == 2 * words["model.embed_tokens.weight"]
    assert 2 * words["model.layers.0.mlp.down_proj.weight"] == 80 * 128
    logits, positions = fed_in_pieces(module.instance(), ids, [4, 1])
    assert_close(logits, all_logits(model, ids)[positions], 2e-6)


def test_a_refused_call_leaves_the_state_whole(llama):
    (model, module), ids = llama, token_ids(CONTEXT)
    decoder = module.instance()
    decoder(ids[:, :60])
    for wrong, message in (
        (ids[:, :11], "11 more token.* after 60 would go past the context of 70"),
        (ids[:, :3] + VOCABULARY, "must lie from 0 to 202"),
        (ids[0, :3], r"shape \(1, n\)"),
        (ids[:, :0], r"shape \(1, n\)"),
        (ids[:, :3].astype(float), "dtype float64"),
    ):
        with pytest.raises(FusetuneError, match=message):
            decoder(wrong)
    # A C program has only the launcher's own check.
    with pytest.raises(FusetuneError, match=r"the counts of all tokens.* 71"):
        decoder._results([ids[:, :11]], {})
    assert_close(decoder(ids[:, 60:]), all_logits(model, ids)[-1:])
    with pytest.raises(FusetuneError, match="past the context"):
        decoder(ids[:, :1])
    with pytest.raises(FusetuneError, match=r"call module.instance\(\)"):
        module(ids)


def test_two_instances_in_two_threads_keep_apart(llama):
    model, module = llama

    def converse(seed):
        decoder, ids = module.instance(), token_ids(CONTEXT, seed)
        expected = all_logits(model, ids)
        for _ in range(5):
            logits, positions = fed_in_pieces(decoder, ids, [5, *[1] * 60])
            assert_close(logits, expected[positions])
            decoder.reset()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(converse, [1, 2]))


def test_ten_thousand_tokens_with_resets_and_new_instances_add_no_memory(llama):
    module, ids, sizes = llama[1], token_ids(CONTEXT), []
    decoder = module.instance()
    for turn in range(220):
        fed_in_pieces(decoder, ids, [1 + turn % 20, *[1] * 50])
        decoder = module.instance() if turn % 2 else decoder
        decoder.reset()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[20] < 1 << 19


def test_verification_stops_a_cache_that_is_not_written(monkeypatch):
    append = cached_attention._append
    monkeypatch.setattr(cached_attention, "_append", lambda n, c, *at: append(n[:1], c[:1], *at))
    with pytest.raises(FusetuneError, match=r"disagrees with transformers|failed its trial"):
        fusetune.build(language_model(num_hidden_layers=1), context=2, threads=1)


def test_verification_stops_a_position_that_does_not_advance(monkeypatch):
    monkeypatch.setattr("fusetune.frontends.torch.decoder_entries.set_state", lambda old, _: None)
    with pytest.raises(FusetuneError, match=r"after 1 earlier call.*disagrees with transformers"):
        fusetune.build(language_model(num_hidden_layers=1), context=2, threads=1)


@slow
def test_a_search_finds_no_fault_in_right_kernels():
    model = language_model(num_hidden_layers=1)
    fusetune.tune(model, context=40, quantize="int4", trials=80, threads=2, log="log.jsonl")
    lines = Path("log.jsonl").read_text()
    assert '"failure"' not in lines
    assert all(name in lines for name in ("packed_gemv", "packed_gemm", "prompt_attention"))


@gpu
@needs_emulator
def test_on_a_gpu_a_token_is_one_graph_launch():
    model, ids = language_model(num_hidden_layers=1), token_ids(5)
    module = fusetune.build(model, context=5, target="cuda")
    decoder, other = module.instance(), module.instance()
    fed_in_pieces(decoder, ids, [2, 1, 1])
    other(token_ids(4, 1))
    with traced() as counts:
        logits = decoder(ids[:, 4:])
    assert counts["graph"] == 1
    assert_close(logits, all_logits(model, ids)[-1:])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.Linear(2, 2), {}, "a language model of transformers"),
        (lambda: "mlp", {}, "a language model of transformers"),
        (lambda: language_model().model, {}, "not a LlamaModel"),
        (lambda: language_model("GPT2"), {"context": 129}, "--context 128 or less"),
        (lambda: language_model(sliding_window=8), {}, "attends to at most 8 tokens"),
        (lambda: language_model("Falcon", alibi=True), {}, "does not use transformers' attention"),
        (lambda: language_model("Bloom"), {}, "does not use transformers' attention interface"),
        (lambda: language_model("Mpt"), {}, "does not use transformers' attention interface"),
        (lambda: language_model("Mamba"), {}, "layers of plain attention"),
        (language_model, {"batch": 0}, "--batch must be from 1"),
        (language_model, {"batch": 2, "context": None}, "needs --context"),
        (language_model, {"context": 1}, "from 2 to"),
        (language_model, {"context": "64"}, "from 2 to"),
        (language_model, {"dim": "tokens=1..4"}, "describe no other"),
    ],
)
def test_what_cannot_be_a_decoder_is_refused(make, options, message):
    with pytest.raises(FusetuneError, match=message):
        fusetune.build(make(), **{"context": 16, **options})


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_greedy_decoding_gives_the_64_tokens_of_transformers(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "In a small village by the sea, at the foot of a hill, there once lived an old woman who"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    expected = model.generate(ids, do_sample=False, max_new_tokens=64, eos_token_id=None)
    decoder, length = fusetune.build(f"hf:{name}", context=256).instance(), ids.shape[1]
    for lengths in ([length], [3, 1, 9, 2, length - 15]):
        decoder.reset()
        tokens = [fed_in_pieces(decoder, ids.numpy(), lengths)[0][-1].argmax()]
        while len(tokens) < 64:
            tokens.append(decoder(np.array([tokens[-1:]])).argmax())
        assert tokens == expected[0, length:].tolist()


@pytest.mark.skipif(not resolve_device("cpu", 1).has_bfloat16, reason="it needs avx512_bf16")
def test_a_prompt_is_multiplied_in_bfloat16(monkeypatch):
    others = [
        each for each in TEMPLATES["cpu"] if each.name not in ("cpu.packed_gemm", "cpu.packed_band")
    ]
    monkeypatch.setitem(TEMPLATES, "cpu", others)
    model, ids = language_model(), token_ids(CONTEXT)
    module = fusetune.build(model, context=CONTEXT, precision="bf16", target="cpu")
    assert any("bf16_packed" in each.template for each in module.variants[1].kernels)
    logits, positions = fed_in_pieces(module.instance(), ids, PIECES)
    expected = all_logits(model, ids)[positions]
    assert 1e-4 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 2e-2
    assert module.source_error > 1e-4
    assert {each.dtype for each in module.state[1:]} == {"bfloat16"}


def test_a_prompt_attends_in_int16(monkeypatch):
    others = [each for each in TEMPLATES["cpu"] if each is not cached_attention.Prompt]
    monkeypatch.setitem(TEMPLATES, "cpu", others)
    model, ids = language_model("Mistral", sliding_window=30), token_ids(CONTEXT)
    module = fusetune.build(model, context=CONTEXT, precision="int16", target="cpu")
    assert "cpu.short_prompt_attention" in {each.template for each in module.variants[1].kernels}
    logits, positions = fed_in_pieces(module.instance(), ids, PIECES)
    expected = all_logits(model, ids)[positions]
    assert 1e-5 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 5e-4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "kind", [pytest.param("Mistral", marks=pytest.mark.slow), "Gemma2", "GraniteSWA"]
)
def test_sliding_windows_capped_scores_and_sinks(kind, target):
    """Every other layer of the Gemma has a window, and its cap is low enough to matter.

    The Granite has sinks.
    """
    capping = (
        {"attn_logit_softcapping": 0.2, "query_pre_attn_scalar": 4} if kind == "Gemma2" else {}
    )
    model, ids = language_model(kind, sliding_window=9, **capping), token_ids(CONTEXT)
    decoder = fusetune.build(model, context=CONTEXT, target=target).instance()
    logits, positions = fed_in_pieces(decoder, ids, PIECES)
    model.set_attn_implementation("eager")
    assert_close(logits, all_logits(model, ids)[positions])
