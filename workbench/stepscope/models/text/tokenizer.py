"""A model's tokenizer, for previews, runs and servers alike. It needs no transformers.

tokenizer.json is used as it stands. transformers rebuilds parts of it by the name of a class, and
for some models then splits text otherwise than in training, or drops its spaces.
"""

import json
import os
from hashlib import sha256
from pathlib import Path
from typing import Any

import tokenizers

from stepscope.config.requests.chat import PLAIN_CHAT, Chat, ChatSettings
from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.text.chat_template import render_chat

# One text is encoded at a time. A pool would only reserve 64 MiB of address space for each core.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
DEFINITION = "tokenizer.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_BOS_EOS = ("bos_token", "eos_token")
_STANDARD_NAMES = (*_BOS_EOS, "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class ModelTokenizer:
    makes_text = True

    def __init__(self, folder: Path, definition: str | None = None) -> None:
        """`definition` stands in for the tokenizer.json of a folder that has an older format."""
        try:
            definition = definition or (folder / DEFINITION).read_text(encoding="utf-8")
            self.backend_tokenizer = tokenizers.Tokenizer.from_str(definition)
            settings = tokenizer_settings(folder)
            templates = _chat_templates(folder, settings)
            self.chat_template, self._tool_template = map(templates.get, ("default", "tool_use"))
            self.response_template: dict[str, Any] | None = settings.get("response_template")
            self._special_tokens = _special_tokens(settings)
            self._add_missing_tokens(folder, settings)
            self._special_tokens |= self._bos_eos_from_config(folder, settings)
        except Exception as error:  # tokenizers has no narrower type
            raise InputError(
                f"The tokenizer in {folder} cannot be loaded ({one_line(error)}). "
                "Mend it, or fetch it again."
            ) from None
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        self.bos_token_id, self.eos_token_id = map(self._id_of, _BOS_EOS)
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

    def template_for(self, settings: ChatSettings) -> str | None:
        return (settings.tools and self._tool_template) or self.chat_template

    def render(self, chat: Chat, settings: ChatSettings = PLAIN_CHAT) -> str:
        return render_chat(self.template_for(settings) or "", chat, self._special_tokens, settings)

    @property
    def digest(self) -> str:
        """Equal for tokenizers that turn the same chat into the same tokens."""
        parts = [self._definition_digest, self.chat_template, self._special_tokens]
        parts += [self._tool_template] if self._tool_template else []
        return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def _id_of(self, name: str) -> int | None:
        token = self._special_tokens.get(name)
        return self.backend_tokenizer.token_to_id(token) if token else None

    def _add_missing_tokens(self, folder: Path, settings: dict[str, Any]) -> None:
        """Fine-tunes often declare their markers in other files alone. Their order gives ids."""
        numbered = {
            int(number): token
            for number, token in (settings.get("added_tokens_decoder") or {}).items()
        }
        extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens")
        special = [
            *self._special_tokens.values(),
            *map(_text, extra if isinstance(extra, list) else ()),
        ]
        for text, number in _read_json(folder / "added_tokens.json").items():
            numbered.setdefault(number, {"content": text, "special": text in special})
        declared: list[dict[str, Any]] = [numbered[number] for number in sorted(numbered)]
        declared += [{"content": text, "special": True} for text in special]
        backend = self.backend_tokenizer
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        for token in declared:
            if token["content"] not in known:
                options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
                backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
                known.add(token["content"])

    def _bos_eos_from_config(self, folder: Path, settings: dict[str, Any]) -> dict[str, str]:
        """GPT-2's settings leave its BOS and EOS to transformers, but its config has them."""
        config = _read_json(folder / "config.json")
        added = self.backend_tokenizer.get_added_tokens_decoder()
        ids = {name: config.get(f"{name}_id") for name in _BOS_EOS if name not in settings}
        return {
            name: added[id_].content
            for name, id_ in ids.items()
            if isinstance(id_, int) and id_ in added
        }


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json overrides special_tokens_map.json, except with a null."""
    older, newer = (
        _read_json(folder / f"{name}.json") for name in ("special_tokens_map", "tokenizer_config")
    )
    return newer | {name: token for name, token in older.items() if newer.get(name) is None}


def _read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _text(token: str | dict[str, str]) -> str:
    return token["content"] if isinstance(token, dict) else token


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The special tokens, by the names under which chat templates know them."""
    extra = settings.get("extra_special_tokens")
    named = dict.fromkeys(_STANDARD_NAMES) | settings | (extra if isinstance(extra, dict) else {})
    return {
        name: _text(token)
        for name, token in named.items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By name. Hermes' models have one of their own for chats with tools."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE}
    if files["default"].exists():
        return {name: f.read_text(encoding="utf-8") for name, f in files.items() if f.exists()}
    # Older multimodal checkpoints keep theirs where only transformers' processors look.
    given = (settings | _read_json(folder / "chat_template.json")).get("chat_template")
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: str(template) for name, template in named.items() if template}


def vocabulary_of(tokenizer: ModelTokenizer | None) -> dict[str, int] | None:
    return tokenizer.backend_tokenizer.get_vocab() if tokenizer else None
