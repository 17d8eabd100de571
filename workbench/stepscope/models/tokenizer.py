"""A model's tokenizer, for previews, runs and servers alike. It needs no transformers.

tokenizer.json is used as it stands. transformers rebuilds parts of it by the name of a class, and
for some models then splits text otherwise than in training, or drops its spaces.
"""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import tokenizers

from stepscope.errors import InputError, one_line
from stepscope.models.chat_template import render_chat

DEFINITION = "tokenizer.json"
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class ModelTokenizer:
    makes_text = True

    def __init__(self, folder: Path, definition: str | None = None) -> None:
        """`definition` stands in for the tokenizer.json of a folder that has an older format."""
        try:
            definition = definition or (folder / DEFINITION).read_text(encoding="utf-8")
            self.backend_tokenizer = tokenizers.Tokenizer.from_str(definition)
            settings = tokenizer_settings(folder)
            self.chat_template = _chat_template(folder, settings)
            self._special_tokens = _special_tokens(settings)
            self._add_missing_tokens(settings)
        except Exception as error:  # tokenizers has no narrower type
            raise InputError(
                f"The tokenizer in {folder} cannot be loaded ({one_line(error)}). "
                "Mend it, or fetch it again."
            ) from None
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        self.bos_token_id, self.eos_token_id = map(self._id_of, ("bos_token", "eos_token"))
        added = self.backend_tokenizer.get_added_tokens_decoder()
        self.special_texts = {id_: token.content for id_, token in added.items() if token.special}
        """By id, the tokens that an answer's text leaves out."""
        self._definition_digest = sha256(definition.encode()).hexdigest()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the calls for batches release the GIL, which a server's loop needs meanwhile.
        (encoding,) = self.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def render(self, chat: Any) -> str:
        return render_chat(self.chat_template or "", chat, self._special_tokens)

    @property
    def digest(self) -> str:
        """Equal for tokenizers that turn the same chat into the same tokens."""
        parts = [self._definition_digest, self.chat_template, self._special_tokens]
        return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def _id_of(self, name: str) -> int | None:
        token = self._special_tokens.get(name)
        return self.backend_tokenizer.token_to_id(token) if token else None

    def _add_missing_tokens(self, settings: dict[str, Any]) -> None:
        """Fine-tunes often declare their markers in tokenizer_config.json alone."""
        backend = self.backend_tokenizer
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        declared = settings.get("added_tokens_decoder") or {}
        for token in (declared[number] for number in sorted(declared, key=int)):
            if token["content"] not in known:
                options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
                backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
                known.add(token["content"])
        named = set(self._special_tokens.values()) - known
        backend.add_special_tokens([t for t in named if backend.token_to_id(t) is not None])


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    """Of the two files the newer, tokenizer_config.json, has the last word."""
    files = (folder / name for name in ("special_tokens_map.json", "tokenizer_config.json"))
    return {
        name: value
        for file in filter(Path.exists, files)
        for name, value in json.loads(file.read_bytes()).items()
        if value is not None
    }


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """By the names under which chat templates know them."""
    extra = settings.get("extra_special_tokens")
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (settings | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    return str(template) if template else None
