"""From a user's text to a decoder's tokens, and back."""

from __future__ import annotations

import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from fusetune.core.errors import FusetuneError, UsageError
from fusetune.formats.tokenizer import unpack_tokenizer
from fusetune.text.generate import Words

_TRAINING_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation\b")
"""It marks the assistant's words for transformers' trainers, and changes no text."""
_LOOSE = re.compile(r" ([.?!,]|n't|'m|'s|'ve|'re)| (') ")
_UNDECIDED = re.compile(r"( (n'?|'[vr]?)?)?\Z")
"""How a text can end in the middle of one of those."""


class Prompts:
    """`packed` is a decoder's tokeniser. Several threads may use this at once."""

    def __init__(self, packed: str) -> None:
        if not packed:
            raise FusetuneError(
                "this decoder was built from a model with no tokeniser; save one in the model's "
                "folder, and build it again"
            )
        self._stored = unpack_tokenizer(packed)
        self._tokenizer = self._loaded(spells=False)

    def _loaded(self, *, spells: bool) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._stored.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = spells
        return tokenizer

    @cached_property
    def _spelling(self) -> Tokenizer:
        """It takes special tokens for plain text."""
        return self._loaded(spells=True)

    @property
    def has_chat_template(self) -> bool:
        return self._stored.chat_template is not None

    def plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def chat(self, messages: Sequence[Any]) -> list[int]:
        """Return the tokens up to where the assistant answers.

        Where a message spells a special token, that stays text and cannot end its turn.
        """
        if not all(isinstance(each, Mapping) and "role" in each for each in messages):
            raise UsageError("each chat message must be a dict with a 'role' and a 'content'")
        added = self._tokenizer.get_added_tokens_decoder().values()
        special = "|".join(re.escape(each.content) for each in added if each.special) or "(?!)"
        fence = uuid.uuid4().hex

        def fenced(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {fenced(key): fenced(each) for key, each in value.items()}
            if isinstance(value, str):
                return re.sub(special, lambda found: f"{fence}{found[0]}{fence}", value)
            return list(map(fenced, value)) if isinstance(value, list | tuple) else value

        tokens: list[int] = []
        for number, piece in enumerate(self._rendered(fenced(messages)).split(fence)):
            own = self._spelling if number % 2 else self._tokenizer
            tokens += own.encode(piece, add_special_tokens=False).ids
        return tokens

    def words_after(self, prompt: list[int], *, closes_up: bool = False) -> Words:
        return (_ClosedWords if closes_up else _Words)(self._tokenizer, prompt)

    def _rendered(self, messages: list[Any]) -> str:
        """These are the settings and the names that templates on the hub are written for."""
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        source = _TRAINING_TAG.sub(r"\1with", self._stored.chat_template or "")
        try:
            names = {"tools": None, "documents": None, **self._stored.special_tokens}
            return jinja.from_string(source).render(
                names, messages=messages, add_generation_prompt=True
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise FusetuneError(
                f"the model's chat template failed: {error}; --raw does without it"
            ) from error


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Words(Words):
    """A stop string may spell a special token, and may begin in the prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream(prompt, skip_special_tokens=True)
        added = tokenizer.get_added_tokens_decoder().items()
        self._special = {number: each.content for number, each in added if each.special}
        self._text, self._known = tokenizer.decode(prompt, skip_special_tokens=False), 0

    def add(self, token: int) -> str:
        piece, self._known = self._stream.step(self._tokenizer, token) or "", len(self._text)
        self._text += self._special.get(token, piece)
        return piece

    def end_in(self, stops: Sequence[str]) -> bool:
        return any(each in self._text[max(0, self._known + 1 - len(each)) :] for each in stops)


class _ClosedWords(_Words):
    """It takes out the spaces that transformers does for some tokenisers, such as T5's."""

    _held = ""

    def add(self, token: int) -> str:
        text = _LOOSE.sub(r"\1\2", self._held + super().add(token))
        piece = _UNDECIDED.sub("", text)
        self._held = text[len(piece) :]
        return piece

    def rest(self) -> str:
        return self._held
