"""Small random language models of transformers, with ragged sizes."""

import numpy as np
import torch
import transformers

VOCABULARY = 203


def language_model(kind="Llama", **changes):
    if kind == "GPT2":
        sizes = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 128}
    else:
        sizes = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    if kind in ("GptOss", "Mixtral"):
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    if kind == "Falcon":
        del sizes["head_dim"]
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "bos_token_id": 1}
    config = getattr(transformers, f"{kind}Config")(
        **sizes | common | {"eos_token_id": 2} | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for row in (each for each in model.parameters() if each.ndim == 1):
        row += 0.2 * torch.randn_like(row)
    return model


def encoder_decoder(kind, **changes):
    """Its weights are large enough for its tokens to depend on the source."""
    sizes = {"vocab_size": VOCABULARY, "d_model": 48, "decoder_start_token_id": 3}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if "T5" in kind:
        sizes |= {"d_kv": 12, "d_ff": 70, "num_layers": 2, "num_heads": 3}
        sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    else:
        for side, layers in (("encoder", 1), ("decoder", 2)):
            sizes |= {f"{side}_layers": layers, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 70}
    if kind == "Whisper":
        sizes |= {"num_mel_bins": 8, "max_source_positions": 21, "max_target_positions": 64}
        sizes |= {"begin_suppress_tokens": None}
    elif "T5" not in kind:
        sizes |= {"max_position_embeddings": 64, "forced_eos_token_id": None}
    config = getattr(transformers, f"{kind}Config")(**sizes | changes)
    auto = "AutoModelForSpeechSeq2Seq" if kind == "Whisper" else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, auto).from_config(config).eval().requires_grad_(False)
    for name, each in model.named_parameters():
        size = 1 if "attention_bias" in name else 0.03 if name == "shared.weight" else 0.2
        each.copy_(size * torch.randn_like(each) + ("norm.weight" in name))
    return model


def source_for(model, length, seed=0):
    if model.main_input_name == "input_ids":
        return token_ids(length, seed)
    return np.random.default_rng(seed).standard_normal((1, 8, 42), np.float32)


def token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=(1, count))


def all_logits(model, ids, source=None):
    """Return those after each token, from one pass with no cache."""
    options = {} if source is None else {"decoder_input_ids": torch.tensor(ids)}
    first = torch.tensor(ids if source is None else source)
    return model(first, use_cache=False, **options).logits[0].float().numpy()


def fed_in_pieces(instance, ids, lengths):
    """Return the logits after each piece, and the positions that they are for."""
    ends = np.cumsum(lengths)
    pieces = np.split(ids[:, : ends[-1]], ends[:-1], 1)
    return np.vstack([instance(piece) for piece in pieces]), ends - 1
