"""From a user's text to a decoder's tokens."""

from __future__ import annotations

import json
import re
import time
import uuid
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from fusetune.core.errors import FusetuneError
from fusetune.formats.manifest import Decoder
from fusetune.formats.tokenizer import unpack_tokenizer

_TRAINING_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation\b")
"""It marks the assistant's words for transformers' trainers, and changes no text."""


class Prompts:
    def __init__(self, decoder: Decoder) -> None:
        if not decoder.tokenizer:
            raise FusetuneError(
                "this decoder was built from a model with no tokeniser; save one in the model's "
                "folder, and build it again"
            )
        self._stored = unpack_tokenizer(decoder.tokenizer)
        self.tokenizer = Tokenizer.from_str(self._stored.definition)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    @property
    def has_chat_template(self) -> bool:
        return self._stored.chat_template is not None

    def plain(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)

    def chat(self, text: str, system: str | None = None) -> list[int]:
        """Return the tokens up to where the assistant answers.

        Where a message spells a special token, that stays text and cannot end its turn.
        """
        added = self.tokenizer.get_added_tokens_decoder().values()
        special = "|".join(re.escape(each.content) for each in added if each.special) or "(?!)"
        fence = uuid.uuid4().hex
        messages = [
            {"role": role, "content": re.sub(special, lambda m: m[0].join([fence] * 2), content)}
            for role, content in (("system", system), ("user", text))
            if content is not None
        ]
        tokens: list[int] = []
        for number, piece in enumerate(self._rendered(messages).split(fence)):
            self.tokenizer.encode_special_tokens = number % 2 == 1
            tokens += self.tokenizer.encode(piece, add_special_tokens=False).ids
        return tokens

    def _rendered(self, messages: list[dict[str, str]]) -> str:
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
