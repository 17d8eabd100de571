"""Single tokens as bytes and as text. A token can be part of a character."""

import re

from tokenizers import Tokenizer

# Byte-level vocabularies write a visible byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = dict(enumerate(_OTHERS, 0x100))


class TokenTexts:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        self._byte_level = bool(tokenizer and "ByteLevel" in repr(tokenizer.decoder))

    def bytes_of(self, token: int) -> bytes:
        if self._tokenizer is None:
            return f" {token}".encode()
        # A model's vocabulary can be padded beyond its tokenizer's.
        name: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if self._byte_level:
            return name.translate(_BYTE_OF).encode("latin-1", "replace")
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        return name.replace("▁", " ").encode()

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")
