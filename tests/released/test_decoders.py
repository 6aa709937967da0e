"""For SSE4: a decoder of format 2 in int4 with a tokeniser, and an encoder-decoder of format 3 with
a step, and its records. They are never made again.
"""

import json
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from language_models import all_logits, encoder_decoder, fed_in_pieces, language_model, token_ids
from networks import assert_close

import fusetune
from fusetune.cli.main import main
from fusetune.core.families import Unknown
from fusetune.records.log import read_logs

STORED = Path(__file__).with_name("module-2-decoder.bin")
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for SSE4")


def stored_model():
    """int4 holds its weights exactly, since every group reaches -8 steps, and so does int8."""
    model = language_model(num_hidden_layers=1, hidden_size=48, intermediate_size=32)
    # This generator's stream is the one that NumPy keeps for good.
    rng = np.random.RandomState(0)
    for name, weights in model.named_parameters():
        peak = 127 if "lm_head" in name else 8
        steps = rng.randint(-peak, peak, weights.shape)
        steps[..., ::16] = -peak
        weights.copy_(torch.tensor(steps / peak / 4 + (weights.ndim == 1)))
    return model


def test_the_decoder_gives_its_logits_and_its_text(capsys):
    model, ids = stored_model(), token_ids(20)
    logits, positions = fed_in_pieces(fusetune.load(STORED).instance(), ids, [6, 1, 12, 1])
    assert_close(logits, all_logits(model, ids)[positions], 1e-3)
    options = ["--prompt", "w7 w100", "--temperature", "0", "--max-tokens", "1", "--json"]
    assert main(["generate", str(STORED), *options]) == 0
    expected = all_logits(model, np.array([[5, 7, 100]]))[-1].argmax()
    assert json.loads(capsys.readouterr().out)["text"].strip() == f"w{expected}"


def stored_encoder_decoder():
    model, rng = encoder_decoder("T5", num_layers=1, d_model=16, d_ff=16), np.random.RandomState(0)
    for _, weights in sorted(model.named_parameters()):
        weights.copy_(torch.tensor(rng.normal(weights.ndim == 1, 0.3, weights.shape)).half())
    return model


def test_the_encoder_decoder_encodes_forks_and_steps():
    model, module = (
        stored_encoder_decoder(),
        fusetune.load(STORED.with_name("module-3-entries.bin")),
    )
    first, ids, sources = module.instance(), token_ids(4), [token_ids(9, 1), token_ids(2, 2)]
    first.encode(sources[0])
    first(ids[:, :3])
    fork = first.fork()
    first.encode(sources[1])
    expected = all_logits(model, ids, sources[0])[3], all_logits(model, ids, sources[1])[0]
    assert_close(module.step([fork, first], ids.T[[3, 0]]), np.stack(expected))


def test_its_records_open_whole():
    log = STORED.with_name("records-1-entries.jsonl")
    families = [each.workload.family for each in read_logs([log])]
    assert len(families) == len(log.read_text().splitlines())
    assert not any(isinstance(each, Unknown) for each in families)
    assert any(each.name == "source_attention" and each.apart for each in families)
