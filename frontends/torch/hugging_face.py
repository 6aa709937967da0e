"""`hf:ORG/NAME[:PART]`: a model of the transformers library, from the hub or from a folder."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fusetune.core.errors import FusetuneError, summarize
from fusetune.frontends.inputs import Given, InputHint
from fusetune.frontends.model import Model
from fusetune.frontends.torch.modules import import_module

_TOKENS, _DECODER_TOKENS, _SAMPLES = 128, 16, 16_000


def load_pretrained(name: str, dtype: Any = torch.float32) -> tuple[Any, Any, tuple[str, ...]]:
    """Return the model or its part, its configuration, and notes on its weights."""
    if Path(name).expanduser().is_dir():
        name, part = str(Path(name).expanduser()), ""
    else:
        name, _, part = name.partition(":")
    whole, notes = _load(name, dtype)
    module = _part(whole, part) if part else whole
    return module, getattr(module, "config", whole.config), notes


def load_tokenizer(name: str) -> Any:
    """Return the one that was saved with a model, if there is one that needs no code of its own."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception:
        return None
    # Where a folder has none, transformers may make up one of special tokens alone.
    has_words = len(tokenizer) > len(tokenizer.all_special_ids)
    return tokenizer if has_words and hasattr(tokenizer, "backend_tokenizer") else None


def fixed_arguments(module: Any) -> dict[str, Any]:
    """A module computes one pass, and so keeps no cache of keys and values."""
    return (
        {"use_cache": False} if "use_cache" in inspect.signature(module.forward).parameters else {}
    )


def import_pretrained(name: str, given: Given) -> list[Model]:
    module, config, notes = load_pretrained(name)
    _settle_rotary(module)
    defaults, usual = usual_inputs(module, config)
    hints = _with_defaults(given.hints, defaults)
    if not hints:
        raise FusetuneError(f"the inputs of hf:{name} are not known; give --input or --inputs")
    for argument, value in fixed_arguments(module).items():
        if argument not in (hint.name for hint in hints):
            hints += (InputHint(argument, None, value=value),)
    with quietly():
        models = import_module(module, replace(given, hints=hints), usual)
    return [replace(each, notes=notes) for each in models]


def _settle_rotary(model: Any) -> None:
    """Longrope keeps a table from its first call. Made while tracing, it would look like state."""
    for each in model.modules():
        if getattr(each, "rope_type", None) == "longrope":
            each(torch.zeros(1), torch.zeros(1, 1, dtype=torch.int64))


def _with_defaults(
    hints: tuple[InputHint, ...], defaults: dict[str, InputHint]
) -> tuple[InputHint, ...]:
    """If the user describes any inputs, the module takes just those."""
    if not hints:
        return tuple(defaults.values())
    named = (hint.name for hint in hints if hint.example is None)
    return (*hints, *(defaults[name] for name in named if name in defaults))


@contextmanager
def quietly() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _load(name: str, dtype: Any) -> tuple[Any, tuple[str, ...]]:
    """Load the architecture that the checkpoint was saved from. Code that it brings is not run."""
    try:
        import transformers
    except ImportError as error:
        raise FusetuneError(
            "hf: models need the transformers library; pip install 'fusetune[hf]'"
        ) from error
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FusetuneError(f"hf:{name} is neither a folder nor a name such as ORG/NAME")
    try:
        with quietly():
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            classes = (getattr(transformers, each, None) for each in config.architectures or ())
            model, report = next(filter(None, classes), transformers.AutoModel).from_pretrained(
                name, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:
        raise FusetuneError(f"cannot load hf:{name}: {summarize(error)}") from error
    missing = sorted(report["missing_keys"])
    notes = [f"the checkpoint lacks {', '.join(missing)}, so those weights are random"]
    return model.eval(), tuple(notes if missing else ())


def _part(model: Any, part: str) -> Any:
    for owner in (model, model.base_model):
        try:
            if isinstance(found := operator.attrgetter(part)(owner), torch.nn.Module):
                return found
        except AttributeError:
            continue
    parts = [name for name, _ in model.base_model.named_children()]
    raise FusetuneError(f"the model has no part {part!r}; its parts are {', '.join(parts)}")


def usual_inputs(module: Any, config: Any) -> tuple[dict[str, InputHint], dict[str, int]]:
    """Return what the model's tokeniser or processor would give, and the sizes of its axes."""
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 224
    height, width = side if isinstance(side, list | tuple) else (side, side)
    tokens = min(_TOKENS, getattr(text, "max_position_embeddings", None) or _TOKENS)
    # Whisper's encoder halves its frames, and takes no other number of them.
    frames = 2 * getattr(config, "max_source_positions", 1500)
    shapes: dict[str, tuple[int | str, ...]] = {
        "input_ids": ("batch", "sequence"),
        "pixel_values": ("batch", getattr(vision, "num_channels", 3), "height", "width"),
        "input_features": ("batch", getattr(config, "num_mel_bins", 80), frames),
        "input_values": ("batch", "samples"),
    }
    accepted = inspect.signature(module.forward).parameters
    shapes = {name: shape for name, shape in shapes.items() if name in accepted}
    if "input_ids" in shapes:
        shapes["attention_mask"] = shapes["input_ids"]
        if getattr(text, "type_vocab_size", 0) > 1:
            shapes["token_type_ids"] = shapes["input_ids"]
    if shapes:
        shapes["decoder_input_ids"] = ("batch", "decoder_sequence")
    hints = {
        name: InputHint(name, shape, _dtype(name), is_default=True)
        for name, shape in shapes.items()
        if name in accepted
    }
    sizes = {"batch": 1, "sequence": tokens, "height": height, "width": width}
    return hints, sizes | {"samples": _SAMPLES, "decoder_sequence": _DECODER_TOKENS}


def _dtype(name: str) -> str:
    return "int64" if name.endswith(("_ids", "_mask")) else "float32"
