"""Calls, steps, forks and rewinds, against recomputing each conversation from its start."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import psutil
import pytest
import torch
from cuda_streams import needs_emulator, traced, upload
from language_models import (
    VOCABULARY,
    all_logits,
    encoder_decoder,
    language_model,
    source_for,
    token_ids,
)
from networks import TARGETS, assert_close

import fusetune
from fusetune import FusetuneError
from fusetune.runtime.module import Module

CONTEXT, BATCH = 24, 5
ACTIONS = ["call", "call", "step", "step", "step", "fork", "rewind", "bad", "bad step", "restart"]


@dataclass(eq=False)
class Conversation:
    """An instance, and what it should hold. Threads hand it on under its lock."""

    instance: object
    tokens: list
    source: object
    lock: object = field(default_factory=threading.Lock)


def act(model, module, rng, group):
    """Do one thing at random to some conversations, and return any new one."""
    first, action, instances = group[0], rng.choice(ACTIONS), [each.instance for each in group]
    new = [rng.randrange(VOCABULARY) for _ in range(rng.choice([1, 1, 3, 9]))]
    ids = np.array([[rng.randrange(VOCABULARY)] for _ in group])
    if action == "call" and len(first.tokens) + len(new) <= CONTEXT:
        first.tokens += new
        expected = all_logits(model, [first.tokens], first.source)[-1:]
        assert_close(first.instance(np.array([new])), expected)
    elif action == "step" and all(len(each.tokens) < CONTEXT for each in group):
        for each, token, logits in zip(group, ids, module.step(instances, ids), strict=True):
            each.tokens += token.tolist()
            assert_close(logits, all_logits(model, [each.tokens], each.source)[-1])
    elif "step" in action:
        ids[rng.randrange(len(ids))] += VOCABULARY * (action == "bad step")
        with pytest.raises(FusetuneError):
            module.step(instances, ids)
    elif action == "fork":
        return [Conversation(first.instance.fork(), list(first.tokens), first.source)]
    elif action == "rewind":
        first.instance.rewind(count := rng.randint(0, len(first.tokens)))
        del first.tokens[len(first.tokens) - count :]
    elif action == "restart":
        first.tokens.clear()
        if first.source is None or rng.random() < 0.3:
            first.instance.reset()
        if first.source is not None:
            first.source = source_for(model, rng.randint(1, 20), rng.randrange(99))
            first.instance.encode(first.source)
    else:
        with pytest.raises(FusetuneError):
            first.instance(np.array([new + [VOCABULARY] * (action == "bad")]))
        with pytest.raises(FusetuneError, match="cannot rewind"):
            first.instance.rewind(rng.choice([-1, len(first.tokens) + 1, 0.5]))
        with pytest.raises(FusetuneError):
            first.instance.encode(np.array([[VOCABULARY]]))
    return []


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["Llama", "T5"])
def test_random_conversations_in_several_threads(kind, target):
    has_source = kind == "T5"
    model = encoder_decoder(kind) if has_source else language_model(num_hidden_layers=1)
    options = {"dim": "source=1..20"} if has_source else {}
    module = fusetune.build(model, context=CONTEXT, batch=BATCH, target=target, **options)
    first, source = module.instance(), source_for(model, 7) if has_source else None
    if has_source:
        first.encode(source)
    first(np.arange(1, 6)[None])
    held = [Conversation(first.fork(), [1, 2, 3, 4, 5], source) for _ in range(8)]

    def converse(seed):
        rng = random.Random(seed)
        for _ in range(150 if target == "cpu" else 15):
            wanted = rng.sample(held[-12:], rng.randint(1, BATCH))
            if group := [each for each in wanted if each.lock.acquire(blocking=False)]:
                held.extend(act(model, module, rng, group))
                for each in group:
                    assert each.instance.length == len(each.tokens)
                    each.lock.release()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(converse, range(3)))


@pytest.fixture(scope="module")
def batched():
    torch.manual_seed(0)
    model = language_model("GPT2", n_layer=1)
    return model, fusetune.build(model, context=8, batch=3, target="cpu")


def started(module, *lengths):
    instances = [module.instance() for _ in lengths]
    for instance, length in zip(instances, lengths, strict=True):
        instance(token_ids(8)[:, :length])
    return instances


def test_a_refused_or_interrupted_step_changes_no_instance(batched, monkeypatch):
    (model, module), ids = batched, np.array([[5], [6], [7]])
    a, b, c, full = started(module, 1, 4, 7, 8)
    stranger = fusetune.build(torch.nn.Tanh().eval(), torch.randn(3), target="cpu").instance()
    for instances, tokens, message in (
        ([a, b, full], ids, "after 8 would go past the context"),
        ([a, b, c], np.array([[5], [6], [VOCABULARY]]), "must lie from 0 to 202"),
        ([a, b, c], ids.astype(float), "dtype float64"),
        ([a, b, c], ids.T, r"shape \(3, 1\)"),
        ([a, b, a], ids, "only once"),
        ([a, b, stranger], ids, "own instances"),
        ([a, b, c, full], ids, "from 1 to 3; build it with a larger --batch"),
        ([], ids, "got 0 instances"),
    ):
        with pytest.raises(FusetuneError, match=message):
            module.step(instances, tokens)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        results = Module._results

        def interrupted(*arguments):
            results(*arguments)
            raise KeyboardInterrupt

        patch.setattr(Module, "_results", interrupted)
        module.step([a, b, c], ids + 9)
    assert [each.length for each in (a, b, c, full)] == [1, 4, 7, 8]
    logits = module.step([a, b, c], torch.tensor(ids))
    for row, token, length in zip(logits.numpy(), ids, (1, 4, 7), strict=True):
        assert_close(row, all_logits(model, [[*token_ids(8)[0, :length], *token]])[-1])


def test_steps_of_the_same_instances_in_two_threads_take_turns(batched):
    (model, module), ids = batched, np.full((3, 1), 9)
    instances = started(module, 1, 1, 1)

    def go(order):
        module.step(instances[::order], ids)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(50):
            list(pool.map(go, [1, -1] * 3))
            expected = all_logits(model, [[token_ids(8)[0, 0], *[9] * 7]])[-1:]
            assert_close(module.step(instances, ids), expected.repeat(3, 0))
            for each in instances:
                each.rewind(7)


def test_a_list_of_prompts_is_stepped_together(batched, monkeypatch):
    (_, module), sizes, step = batched, [], Module.step
    prompts = [token_ids(length, length)[0] for length in (6, 1, 8, 3, 2, 5)]
    alone = [module.generate(each, seed=1) for each in prompts]
    monkeypatch.setattr(Module, "step", lambda m, x, ids: sizes.append(len(x)) or step(m, x, ids))
    together = module.generate(prompts, seed=1)
    assert [(x.tokens, x.stop) for x in together] == [(x.tokens, x.stop) for x in alone]
    assert sum(sizes) == sum(len(each.tokens) - 1 for each in alone) > 2 * len(sizes)


def test_a_model_with_other_state_gets_no_step():
    model = language_model(num_hidden_layers=1)
    model.model.norm.register_buffer("calls", torch.zeros(()))
    model.model.norm.register_forward_hook(lambda norm, _, y: y * norm.calls.add_(1) ** 0)
    with pytest.raises(FusetuneError, match=r"changes its buffer 'model.norm.calls'.* --batch"):
        fusetune.build(model, context=2, batch=2)


def test_verification_stops_a_step_that_mixes_up_its_conversations(monkeypatch):
    results = Module._results

    def mixed_up(module, values, into, entry=""):
        values = [*values[:2], values[2][::-1].copy()] if entry == "step" else values
        return results(module, values, into, entry)

    monkeypatch.setattr(Module, "_results", mixed_up)
    with pytest.raises(FusetuneError, match="disagrees with transformers"):
        fusetune.build(language_model(num_hidden_layers=1), context=2, batch=2, target="cpu")


@pytest.mark.gpu
@needs_emulator
def test_on_a_gpu_a_step_of_any_instances_is_one_graph_launch():
    model, ids = language_model(num_hidden_layers=1), np.array([[5], [6], [7]])
    module = fusetune.build(model, context=8, batch=4, target="cuda", precision="bf16")
    assert {each.dtype for each in module.state[1:]} == {"bfloat16"}
    instances = started(module, 2, 3, 1, 5)
    module.step(instances[:3], ids)
    with traced() as counts:
        logits = module.step(instances[:0:-1], ids)
    assert counts["graph"] == 1
    assert_close(logits[0], all_logits(model, [[*token_ids(8)[0, :5], 5]])[-1], 3e-2)
    on_the_gpu = module.step(instances[3:1:-1], upload(ids[:2]))
    assert_close(on_the_gpu.numpy()[0], all_logits(model, [[*token_ids(8)[0, :5], 5, 5]])[-1], 3e-2)


def test_a_reset_gives_the_cache_back():
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256}
    model, tokens = language_model(num_hidden_layers=1, hidden_size=32, **heads), 1024
    instance = fusetune.build(model, context=tokens, target="cpu").instance()
    for piece in np.split(token_ids(tokens), 64, 1):
        instance(piece)
    full = psutil.Process().memory_info().rss
    instance.reset()
    assert full - psutil.Process().memory_info().rss > 0.9 * 8 * 16 * 256 * tokens
    assert_close(instance(ids := token_ids(3, 1))[0], all_logits(model, ids)[-1])


def test_only_a_decoder_has_tokens():
    instance = fusetune.build(torch.nn.Tanh().eval(), torch.randn(3), target="cpu").instance()
    for use in (
        lambda: instance.length,
        lambda: instance.rewind(0),
        lambda: instance.generate("a"),
    ):
        with pytest.raises(fusetune.FusetuneError, match="not a decoder"):
            use()
