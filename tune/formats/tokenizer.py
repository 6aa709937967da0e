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


def closes_up(tokenizer: Any) -> bool:
    """Tell whether one of transformers takes out the space before punctuation as it decodes."""
    ids = tokenizer.encode("a .", add_special_tokens=False)
    return bool(tokenizer.decode(ids) != tokenizer.backend_tokenizer.decode(ids, False))


def unpack_tokenizer(text: str) -> StoredTokenizer:
    return StoredTokenizer(**json.loads(zlib.decompress(base64.b64decode(text))))
