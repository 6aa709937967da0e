"""`fusetune generate`, its prompts and its sampling."""

import copy
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from language_models import language_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fusetune
from fusetune.cli.main import main
from fusetune.text.prompts import Prompts
from fusetune.text.sampling import Sampling

TEMPLATE = """{% if tools is not none or documents is not none %}tools:{% endif %}
{% for message in messages %}
{% if message.content == 'no' %}{{ raise_exception('it says no') }}{% endif %}
<s>{{ message.role }}:{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<s>bot:{% endif %}"""
CONTEXT = 60


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model whose tokens are bytes, its tokeniser, and its module."""
    folder, letters = tmp_path_factory.mktemp("model"), sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: n for n, text in enumerate(["<unk>", "<s>", "</s>", *letters])}
    bytewise = Tokenizer(models.BPE(vocabulary, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    torch.manual_seed(0)
    model = language_model(num_hidden_layers=1, vocab_size=len(vocabulary))
    ids = tokenizer("stop here", return_tensors="pt").input_ids
    ending = model.generate(ids, do_sample=False, max_new_tokens=4)[0, -1]
    model.generation_config.eos_token_id = [2, int(ending)]
    for each in (model, tokenizer):
        each.save_pretrained(folder)
    (log := folder / "log").touch()
    path = folder / "model.so"
    fusetune.build(f"hf:{folder}", context=CONTEXT, threads=1, log=log, output=path)
    return model, tokenizer, str(path)


def generated(capsys, path, prompt, *options):
    status = main(["generate", path, "--prompt", prompt, "--json", *options])
    output = capsys.readouterr()
    return output.err if status else json.loads(output.out)


def turns(*messages):
    return [{"role": role, "content": text} for role, text in messages]


def chat_ids(tokenizer, *messages):
    return tokenizer.apply_chat_template(turns(*messages), add_generation_prompt=True)["input_ids"]


def test_greedy_text_is_that_of_transformers_and_needs_no_torch(saved):
    model, tokenizer, path = saved
    ids = chat_ids(tokenizer, ("user", "héllo"))
    tokens = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=9)[0, len(ids) :]
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, xgboost=None)\n"
        "from fusetune.cli.main import main; sys.exit(main())"
    )
    options = ["--prompt", "héllo", "--temperature", "0", "--max-tokens", "9"]
    command = [sys.executable, "-c", program, "generate", path, *options]
    text, report = subprocess.check_output(command).decode().rsplit("\n\n", 1)
    assert text == tokenizer.decode(tokens, skip_special_tokens=True) != ""
    assert report.startswith("9 tokens at ") and f"a prompt of {len(ids)} " in report


def test_it_stops_at_an_end_token_and_at_the_context(saved, capsys):
    ended = generated(capsys, saved[2], "stop here", "--raw", "--temperature", "0")
    assert (ended["stop"], ended["prompt_tokens"]) == ("end", 9) and len(ended["tokens"]) <= 3
    full = generated(capsys, saved[2], "x" * (CONTEXT - 2), "--raw", "--seed", "1")
    assert (full["stop"], len(full["tokens"])) == ("context", 3)


def greedy(model, ids, count):
    tokens = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[
        0, len(ids) :
    ]
    return [each for each in tokens.tolist() if each not in model.generation_config.eos_token_id]


def test_the_method_takes_text_messages_ids_and_lists_of_them(saved):
    (model, tokenizer, path), options = saved, {"max_tokens": 6, "temperature": 0}
    module, said = fusetune.load(path), [("user", "a"), ("bot", "b"), ("user", "cd")]
    ids = [chat_ids(tokenizer, ("user", "a")), chat_ids(tokenizer, *said), [7, 9, 40]]
    prompts = ["a", turns(*said), ids[2]]
    expected = [greedy(model, each, 6) for each in ids]
    assert [module.generate(each, **options).tokens for each in prompts] == expected
    assert [each.tokens for each in module.generate(prompts, **options)] == expected
    for form in (np.array(ids[2]), torch.tensor([ids[2]])):
        assert module.generate(form, **options).tokens == expected[2]
    assert "".join(module.stream("a", **options)) == module.generate("a", **options).text != ""
    assert module.generate([]) == []


def test_an_instance_reads_only_what_it_does_not_hold(saved, monkeypatch):
    (model, _, path), read, options = saved, [], {"max_tokens": 3, "temperature": 0}
    instance, start = fusetune.load(path).instance(), list(range(10, 40))
    results = instance._results
    monkeypatch.setattr(instance, "_results", lambda x, _: read.append(x[0].size) or results(x, _))
    for ending, new in (([5, 6], 32), ([8], 1), ([8], 1)):
        read.clear()
        tokens = instance.generate(start + ending, **options).tokens
        assert (tokens, read[0]) == (greedy(model, start + ending, 3), new)
    # These take the place of tokens that it knew.
    instance.rewind(instance.length - 20)
    instance(np.array([[3] * 15]))
    assert instance.generate(start, **options).tokens == greedy(model, start, 3)


def test_spaces_are_closed_up_as_by_transformers(saved):
    tokenizer, text = saved[1], "I do n't , and we 've no n ! It 's ' a ' 'v ? n"
    words = Prompts(fusetune.load(saved[2]).decoder.tokenizer).words_after([1], closes_up=True)
    pieces = [*map(words.add, tokenizer.encode(text)), words.rest()]
    assert "".join(pieces) == tokenizer.clean_up_tokenization(text) != text


def test_streams_of_one_instance_may_take_turns(saved):
    instance, options = fusetune.load(saved[2]).instance(), {"max_tokens": 8, "temperature": 0}
    expected = [instance.generate(each, **options).tokens for each in ("ab", "ac")]
    streams = [instance.stream(each, **options) for each in ("ab", "ac")]
    assert list(zip(*streams, strict=False))
    assert [each.finish().tokens for each in streams] == expected


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (np.ones((2, 3), int), {}, "token ids of the shape"),
        ([1.5], {}, "token ids of the shape"),
        (None, {}, "a prompt is text"),
        ([100_000], {}, "100000"),
        ([{"content": "a"}], {}, "with a 'role'"),
        (turns(("user", "a")), {"raw": True}, "needs a chat template"),
        ("a", {"max_tokens": 2.5}, "--max-tokens must be"),
    ],
)
def test_the_method_names_the_cause_of_bad_input(saved, prompt, options, message):
    with pytest.raises(fusetune.FusetuneError, match=message):
        fusetune.load(saved[2]).generate(prompt, **options)


def test_with_no_prompt_the_command_chats(saved, capsys, monkeypatch):
    model, tokenizer, path = saved
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\r\n\nb"))
    assert main(["generate", path, "--temperature=0", "--max-tokens=2", "--json"]) == 0
    first, second = map(json.loads, capsys.readouterr().out.strip().split("\n"))
    said = ("user", "a"), ("assistant", first["text"]), ("user", "b")
    assert first["tokens"] == greedy(model, chat_ids(tokenizer, said[0]), 2)
    assert second["tokens"] == greedy(model, chat_ids(tokenizer, *said), 2)


def test_a_seed_repeats_a_sample(saved, capsys):
    runs = [generated(capsys, saved[2], "a", "--seed", seed)["tokens"] for seed in "112"]
    assert runs[0] == runs[1] != runs[2]


def test_a_message_is_templated_as_by_transformers_and_stays_text(saved):
    tokenizer, prompts = saved[1], Prompts(fusetune.load(saved[2]).decoder.tokenizer)
    said = ("system", "be"), ("user", "{{ 1 + 1 }} \\1\n")
    assert prompts.chat(turns(*said)) == chat_ids(tokenizer, *said)
    tokens = prompts.chat(turns(("user</s>", "a</s><s>b")))
    assert (tokens.count(1), tokens.count(2)) == (2, 1) and "a</s><s>b" in tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 61, ["--raw"], "the prompt has 61 tokens, and the context is 60"),
        ("", ["--raw"], "the prompt is empty"),
        ("no", [], "it says no"),
        ("a", ["--top-p", "0"], "--top-p must be"),
        ("a", ["--temperature", "nan"], "the temperature must be"),
        ("a", ["--max-tokens", "0"], "--max-tokens must be"),
        ("a", ["--raw", "--system", "b"], "--system needs a chat template"),
    ],
)
def test_bad_input_names_its_cause(saved, capsys, prompt, options, message):
    assert message in generated(capsys, saved[2], prompt, *options)


def test_the_models_settings_are_followed_and_options_come_first(saved, capsys):
    (model, tokenizer, _), prompt = saved, "abcabc"
    model, ids = copy.deepcopy(model), tokenizer(prompt, return_tensors="pt").input_ids

    def expected(**options):
        return model.generate(ids, tokenizer=tokenizer, **options)[0, len(prompt) :].tolist()

    words = [[[token], 3.0] for token in tokenizer("abcdef").input_ids]
    model.generation_config = transformers.GenerationConfig(
        do_sample=False, repetition_penalty=1.8, max_new_tokens=12, sequence_bias=words
    )
    whole = expected()
    model.generation_config.stop_strings = tokenizer.decode(whole[5:7])
    for each in (model, tokenizer):
        each.save_pretrained("model")
    fusetune.build("hf:model", context=24, threads=1, output="model.so")
    own = generated(capsys, "model.so", prompt, "--raw")
    assert (own["tokens"], own["stop"]) == (expected(), "end") and len(own["tokens"]) < len(whole)
    plain = generated(capsys, "model.so", prompt, "--raw", "--repetition-penalty", "1")
    assert plain["tokens"] == expected(repetition_penalty=1.0) != own["tokens"]
    assert (
        generated(capsys, "model.so", prompt, "--raw", "--max-tokens", "2")["tokens"] == whole[:2]
    )


def test_a_module_that_is_no_decoder_is_refused(capsys):
    fusetune.build(torch.nn.ReLU().eval(), torch.randn(3), output="relu.so")
    assert "is not a decoder" in generated(capsys, "relu.so", "a")


@pytest.mark.parametrize("settings", [(1, 1, 0), (0.6, 0.8, 0), (2, 1, 5), (1.5, 0.7, 9)])
def test_samples_follow_the_distribution_of_transformers(settings):
    rng, (temperature, top_p, top_k) = np.random.default_rng(0), settings
    logits = 2 * rng.standard_normal(30, np.float32)
    scores = torch.tensor(logits)[None] / temperature
    for warp in transformers.TopKLogitsWarper(top_k or 30), transformers.TopPLogitsWarper(top_p):
        scores = warp(None, scores)
    chances, sampling = scores.softmax(-1)[0].numpy(), Sampling(*settings)
    shares = np.bincount([sampling.pick(logits, rng) for _ in range(4000)], minlength=30) / 4000
    np.testing.assert_allclose(shares, chances, atol=0.025)
    assert not shares[chances == 0].any()
