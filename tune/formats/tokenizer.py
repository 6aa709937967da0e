"""A decoder's tokeniser and chat template, as the text that its manifest holds."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class StoredTokenizer:
    """`definition` is a tokenizer.json. A `chat_template` may name the `special_tokens`."""

    definition: str
    chat_template: str | None
    special_tokens: dict[str, str]


def pack_tokenizer(tokenizer: Any) -> str:
    """Take one of transformers."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    special = {name: str(text) for name, text in tokenizer.special_tokens_map.items()}
    stored = StoredTokenizer(tokenizer.backend_tokenizer.to_str(), template, special)
    return base64.b64encode(zlib.compress(json.dumps(asdict(stored)).encode())).decode()


def unpack_tokenizer(text: str) -> StoredTokenizer:
    return StoredTokenizer(**json.loads(zlib.decompress(base64.b64decode(text))))
