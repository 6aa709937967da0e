"""Each setting of a generation_config, against what `generate` of transformers makes of it."""

import numpy as np
import pytest
import torch
import transformers
from language_models import VOCABULARY, language_model

from fusetune.formats.generation import Generation
from fusetune.text.penalties import Penalties
from fusetune.text.sampling import Sampling

USUAL, END, MOST = {"temperature": 0.7, "top_p": 0.9}, 2, 10
PROMPT = [5, 9, 5, 9, 7, 5]
FEW = {"sequence_bias": [[[5], 6.0], [[9], 6.0], [[7], 6.0]], "min_new_tokens": 8}
"""With these, a reply has many repeats."""
SETTINGS = [
    {"repetition_penalty": 1.7, "encoder_repetition_penalty": 1.2},
    {"no_repeat_ngram_size": 2, **FEW},
    {"no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 3, **FEW},
    {"bad_words_ids": [[11], [5, 9], [7, 5, 5], [END]], **FEW},
    {"sequence_bias": [[[5, 30], 20.0], [[30, 31], -3.0]]},
    {"suppress_tokens": [3, 4, 900], "begin_suppress_tokens": [8]},
    {"min_length": 9},
    {"min_length": 20, "min_new_tokens": 2},
    {"forced_bos_token_id": 40, "forced_eos_token_id": [END, 41], "begin_suppress_tokens": [8]},
    {"exponential_decay_length_penalty": (3, 1.3)},
    {"remove_invalid_values": True, "min_length": 9},
    *(
        {"do_sample": True, **each}
        for each in (
            {},
            {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1},
            {"top_h": 0.4, "top_k": 9},
            {"min_p": 0.2, "top_k": 0},
            {"typical_p": 0.5, "temperature": 1.3},
            {"epsilon_cutoff": 0.02},
            {"eta_cutoff": 0.02, "top_k": 0, "temperature": 0.5},
        )
    ),
]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return language_model(num_hidden_layers=1)


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:1]], ids=["long", "one"])
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: "-".join(each))
def test_each_steps_scores_are_those_of_transformers(model, settings, prompt):
    shown = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    config = transformers.GenerationConfig(
        eos_token_id=END, max_new_tokens=MOST, **settings, **shown
    )
    result, own = model.generate(torch.tensor([prompt]), config), Generation.of(config)
    reply = result.sequences[0, len(prompt) :].tolist()
    for step, (logits, expected) in enumerate(zip(result.logits, result.scores, strict=True)):
        scores = Penalties(own, [END], prompt, prompt, MOST).applied(
            logits[0].numpy(), reply[:step]
        )
        if own.do_sample:
            tokens, chances = Sampling.chosen({}, own, USUAL).distribution(scores)
            scores, expected = np.bincount(tokens, chances, VOCABULARY), expected.softmax(-1)
        np.testing.assert_allclose(scores, expected[0], rtol=1e-4, atol=1e-6)


def test_the_user_comes_before_the_model_and_that_before_the_defaults():
    assert Sampling.chosen({}, Generation(), USUAL) == Sampling(0.7, 0.9)
    assert Sampling.chosen({}, Generation(do_sample=False), USUAL) == Sampling(0)
    assert Sampling.chosen({"top_k": 3}, Generation(do_sample=False), USUAL) == Sampling(
        0.7, 0.9, 3
    )
    stated = Generation(do_sample=True, temperature=0.2, top_p=0.5)
    assert Sampling.chosen({"temperature": 0.7}, stated, USUAL) == Sampling(0.7, 0.5, 50)


def test_other_ways_to_search_are_named():
    config = transformers.GenerationConfig(num_beams=4, guidance_scale=1.0)
    assert Generation.of(config).not_followed == ("num_beams",)
