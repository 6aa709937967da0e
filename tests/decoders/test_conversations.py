"""Calls, forks, rewinds and resets, against recomputing each conversation from its start."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from language_models import VOCABULARY, all_logits, language_model, token_ids
from networks import TARGETS, assert_close

import fusetune

CONTEXT = 24


def converse(model, first, seed, turns):
    """Each thread forks the `first`, which holds tokens 1 to 5."""
    rng, held = random.Random(seed), [(first.fork(), [1, 2, 3, 4, 5])]
    for _ in range(turns):
        instance, tokens = rng.choice(held)
        new = [rng.randrange(VOCABULARY) for _ in range(rng.choice([1, 1, 3, 9]))]
        action = rng.choice(["call", "call", "call", "fork", "rewind", "rewind", "bad", "reset"])
        if action == "call" and len(tokens) + len(new) <= CONTEXT:
            tokens += new
            assert_close(instance(np.array([new]))[0], all_logits(model, [tokens])[-1])
        elif action == "fork":
            held.append((instance.fork(), list(tokens)))
        elif action == "rewind":
            instance.rewind(count := rng.randint(0, len(tokens)))
            del tokens[len(tokens) - count :]
        elif action == "reset":
            instance.reset()
            tokens.clear()
        else:
            with pytest.raises(fusetune.FusetuneError):
                instance(np.array([new + [VOCABULARY] * (action == "bad")]))
            with pytest.raises(fusetune.FusetuneError, match="cannot rewind"):
                instance.rewind(rng.choice([-1, len(tokens) + 1, 0.5]))
        assert instance.length == len(tokens)


@pytest.mark.parametrize("target", TARGETS)
def test_random_conversations_in_several_threads(target):
    model = language_model(num_hidden_layers=1)
    first = fusetune.build(model, context=CONTEXT, target=target).instance()
    first(np.arange(1, 6)[None])
    with ThreadPoolExecutor(3) as pool:
        turns = 150 if target == "cpu" else 20
        list(pool.map(lambda seed: converse(model, first, seed, turns), range(3)))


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
