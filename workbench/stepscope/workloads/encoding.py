"""Encodes a request's prompt as token ids: the chat template, images and clipping."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from stepscope.config import RunConfig
from stepscope.config.groups import ClipSide
from stepscope.config.requests.chat import PLAIN_CHAT, Chat, ChatSettings
from stepscope.config.requests.spec import MAX_REQUEST_LENGTH, RequestSpec
from stepscope.errors import InputError
from stepscope.models.replies.formats import ReplyFormat, reply_format
from stepscope.models.text.template_messages import template_messages
from stepscope.models.vision.image_files import ImageFile
from stepscope.models.vision.images import (
    Image,
    ImageReader,
    PlacedImage,
    place_images,
    with_image_marks,
)
from stepscope.workloads.prepared import Cut
from stepscope.workloads.prompt_images import PromptImages

# A text that seems too long is first measured in chunks, which take little memory.
CHARACTERS_PER_TOKEN = 6  # more than prose or code has, so that a prompt that fits is read once
MAX_UNMEASURED_CHARACTERS = 2**20
CHUNK_CHARACTERS = 2**16
MARGIN_TOKENS = 2048  # for the tokens that the chunks' edges split
ENDING_CHARACTERS = 1024  # for what a template writes after the last message
_TEMPLATE_SETTINGS = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")


class Tokenizer(Protocol):
    """A model's own tokenizer, or a stand-in."""

    makes_text: bool

    @property
    def response_template(self) -> dict[str, Any] | None: ...

    @property
    def bos_token_id(self) -> int | None: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]: ...

    def template_for(self, settings: ChatSettings) -> str | None: ...

    def render(self, chat: Chat, settings: ChatSettings) -> str: ...


class ByteTokenizer:
    """For weights without a tokenizer: the ids are the text's UTF-8 bytes."""

    makes_text = False
    response_template = None
    bos_token_id = None

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]:
        return text.encode()

    def template_for(self, settings: ChatSettings) -> str | None:
        return "a message a line"

    def render(self, chat: Chat, settings: ChatSettings) -> str:
        return "\n".join(message["content"] for message in chat)


class Prompt(NamedTuple):
    token_ids: Sequence[int]
    text: str | None = None
    chat: Chat | None = None
    images: tuple[PlacedImage, ...] = ()
    abridged: bool = False
    """Far too long to fit, so its ids are only those that clipping could keep, and some more."""
    settings: ChatSettings = PLAIN_CHAT
    reply_format: ReplyFormat | None = None

    @property
    def may_be_clipped(self) -> bool:
        """Not with images, which it could cut in two. An abridged chat's were never placed."""
        unplaced = self.abridged and any("images" in message for message in self.chat or ())
        return not (self.images or unplaced)


class KnownPrompt(NamedTuple):
    token_ids: list[int]
    cut: Cut | None


NO_PROMPT = Prompt(())
KnownPrompts = Mapping[tuple[Hashable, int | None], KnownPrompt]
"""By `prompt_key`, and by their room if they were clipped."""


def prompt_key(prompt: Chat | str, settings: Mapping[str, Any]) -> Hashable:
    """Equal for prompts that give the same text to the tokenizer, on the same day."""
    if isinstance(prompt, str):
        return prompt
    return (json.dumps([prompt, *(settings.get(name) or None for name in _TEMPLATE_SETTINGS)]),)


class PromptEncoder:
    def __init__(
        self,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        max_length: int,
        image_reader: ImageReader | None = None,
        images: Sequence[ImageFile] = (),
        known: KnownPrompts | None = None,
    ) -> None:
        """No request will run with more than `max_length` tokens."""
        self._config = config
        self._given_tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_tokens_read = max_length + MARGIN_TOKENS
        self._image_reader = image_reader
        self._images = PromptImages(config, image_reader, images, max_length)
        self._known = known or {}

    def encode(self, spec: RequestSpec, settings: ChatSettings = PLAIN_CHAT) -> Prompt:
        """The prompt of a request that has text or token ids."""
        settings.check_tool_choice()
        is_raw = spec.prompt_token_ids or spec.raw or self._config.raw
        if is_raw and not spec.messages and (name := _chat_setting(settings)):
            raise InputError(f"{name} needs a chat. Drop it, or give text that is not raw.")
        if given := spec.prompt_token_ids:
            abridged = len(given) > self._max_tokens_read + CHUNK_CHARACTERS
            if abridged:
                read = self._max_tokens_read
                given = given[:read] if self._config.clip_side == "end" else given[-read:]
            return self._with_images(Prompt(self.checked(given), abridged=abridged))
        if spec.messages:
            return self.encode_chat([message.model_dump() for message in spec.messages], settings)
        assert spec.prompt is not None
        needs_chat = self._config.system is not None or _chat_setting(settings)
        if (self._tokenizer.template_for(settings) or needs_chat) and not is_raw:
            return self.encode_chat([{"role": "user", "content": spec.prompt}], settings)
        return self.encode_text(spec.prompt)

    def encode_text(self, text: str) -> Prompt:
        return self._encoded(Prompt((), text), text)

    def encode_chat(self, chat: Chat, settings: ChatSettings = PLAIN_CHAT) -> Prompt:
        if self._config.system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": self._config.system}, *chat]
        tokenizer = self._tokenizer
        if not (template := tokenizer.template_for(settings)):
            raise InputError(
                f"{self._config.model} has no chat template, which messages, system and tools "
                "need. Give plain prompts, or use an instruction-tuned model."
            )
        messages = template_messages(chat, settings, template)
        images = self._images.of(messages)
        if reader := self._image_reader:
            messages = with_image_marks(messages, len(self._images.shared), reader, template)
        text = tokenizer.render(messages, settings)
        reply = reply_format(template, tokenizer.response_template, settings, chat, text)
        prompt = Prompt((), chat[-1]["content"], chat, settings=settings, reply_format=reply)
        return self._encoded(prompt, text, images)

    def count(self, text: str) -> int:
        """The text's tokens, give or take one or two for each chunk after the first."""
        return sum(self._chunk_counts(text))

    def cut_tokens(self, prompt: Prompt, length: int, side: ClipSide) -> list[int]:
        """A chat keeps its generation prompt, whichever side is cut."""
        token_ids = prompt.token_ids
        if side == "start":
            return list(token_ids[-length:])
        ending = self._chat_ending if prompt.chat and 2 * self._chat_ending <= length else 0
        return [*token_ids[: length - ending], *token_ids[len(token_ids) - ending :]]

    def recorded(self, prompt: Prompt, room: int | None = None) -> KnownPrompt | None:
        """The prompt as the original of a repeat sent it: whole, or clipped to `room` tokens."""
        given = prompt.chat or prompt.text
        if not (given and self._known):
            return None
        known = self._known.get((prompt_key(given, vars(prompt.settings)), room))
        return known and known._replace(token_ids=list(self.checked(known.token_ids)))

    def _encoded(self, prompt: Prompt, text: str, images: Sequence[Image] = ()) -> Prompt:
        if not images and (known := self.recorded(prompt)):
            return prompt._replace(token_ids=known.token_ids)
        kept = self._abridged(text)
        # A template writes its own special tokens, but LLaVA's leave the BOS to the tokenizer.
        adds_bos = bool(self._image_reader or not prompt.chat)
        token_ids = self._tokenize(kept, special_tokens=adds_bos)
        if adds_bos and list(token_ids[:2]) == [self._tokenizer.bos_token_id] * 2:
            token_ids = token_ids[1:]  # the text has its own
        abridged = len(kept) < len(text)
        prompt = prompt._replace(token_ids=self.checked(token_ids), abridged=abridged)
        return prompt if abridged and images else self._with_images(prompt, images)

    def _abridged(self, text: str) -> str:
        """Leaves out text that could never fit: tokenizing takes 100 times a text's memory."""
        if len(text) > MAX_REQUEST_LENGTH:
            raise InputError(
                f"The prompt is over the limit of {MAX_REQUEST_LENGTH:,} characters. Shorten it."
            )
        if len(text) > min(CHARACTERS_PER_TOKEN * self._max_tokens_read, MAX_UNMEASURED_CHARACTERS):
            ends = range(CHUNK_CHARACTERS, len(text) - CHUNK_CHARACTERS, CHUNK_CHARACTERS)
            for end, tokens in zip(ends, accumulate(self._chunk_counts(text)), strict=False):
                if tokens > self._max_tokens_read:
                    return text[:end] + text[-ENDING_CHARACTERS:]
        return text

    def _chunk_counts(self, text: str) -> Iterator[int]:
        for start in range(0, len(text), CHUNK_CHARACTERS):
            yield len(self._tokenize(text[start : start + CHUNK_CHARACTERS], special_tokens=False))

    @cached_property
    def _chat_ending(self) -> int:
        """How many tokens the template puts after the last message."""
        one, other = (self.encode_chat([{"role": "user", "content": c}]).token_ids for c in "ab")
        pairs = zip(reversed(one), reversed(other), strict=False)
        return next((count for count, (a, b) in enumerate(pairs) if a != b), 0)

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is None:
            raise InputError(
                f"{self._config.model} has no tokenizer, so it cannot read text. "
                "Add the tokenizer's files, or give prompt_token_ids."
            )
        return self._given_tokenizer

    def _with_images(self, prompt: Prompt, own: Sequence[Image] = ()) -> Prompt:
        """Images that the prompt has no placeholder for come first, after any BOS."""
        if not (self._image_reader and (shown := own or self._images.shared)):
            return prompt
        token, token_ids = self._image_reader.token, list(prompt.token_ids)
        if token not in token_ids:
            first = int(token_ids[0] == getattr(self._given_tokenizer, "bos_token_id", None))
            token_ids[first:first] = self._image_reader.mark * len(shown)
        token_ids, images = place_images(token_ids, shown, token)
        return prompt._replace(token_ids=token_ids, images=images)

    def _tokenize(self, text: str, special_tokens: bool) -> Sequence[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text holds {text[error.start]!a}, which is only half a character. Remove it."
            ) from None
        return self._tokenizer.encode(text, add_special_tokens=special_tokens)

    def checked(self, token_ids: Sequence[int]) -> Sequence[int]:
        if not token_ids:
            raise InputError("The prompt comes to no tokens. Give the model something to answer.")
        if (highest := max(token_ids)) >= self._vocab_size:
            raise InputError(
                f"Token id {highest} is outside the model's vocabulary. "
                f"Use ids from 0 to {self._vocab_size - 1}, made by this model's tokenizer."
            )
        return token_ids


def _chat_setting(settings: ChatSettings) -> str | None:
    """One that a prompt without a template would miss. A template's variables it does not."""
    return next((n for n in ("tools", "continue_final_message") if getattr(settings, n)), None)
