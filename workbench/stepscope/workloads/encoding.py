"""From a request's text to token ids."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.request import LONGEST_REQUEST, RequestSpec
from stepscope.workloads.images import Eyes, PlacedImage, place_images, with_image_marks
from stepscope.workloads.prepared import Chat


class Tokenizer(Protocol):
    """A model's own, or a stand-in."""

    @property
    def chat_template(self) -> str | None: ...

    @property
    def bos_token_id(self) -> int | None: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]: ...

    def render(self, chat: Any) -> str: ...


class ByteTokenizer:
    """For weights without a tokenizer: the ids are the text's UTF-8 bytes."""

    chat_template = "a message a line"
    bos_token_id = None

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]:
        return text.encode()

    def render(self, chat: Chat) -> str:
        return "\n".join(message["content"] for message in chat)


class Prompt(NamedTuple):
    token_ids: Sequence[int]
    text: str | None = None
    chat: Chat | None = None
    images: tuple[PlacedImage, ...] = ()


NO_PROMPT = Prompt(())


class PromptEncoder:
    def __init__(
        self,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        eyes: Eyes | None = None,
    ) -> None:
        self._config = config
        self._given_tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eyes = eyes
        self._images = [eyes.read(path) for path in config.image] if eyes else []

    def encode(self, spec: RequestSpec) -> Prompt:
        """The prompt of a request that has text or token ids."""
        if spec.prompt_token_ids:
            return self._illustrated(Prompt(self._checked(spec.prompt_token_ids)))
        if spec.messages:
            return self.encode_chat([message.model_dump() for message in spec.messages])
        assert spec.prompt is not None
        wants_chat = self._tokenizer.chat_template or self._config.system is not None
        if wants_chat and not (spec.raw or self._config.raw):
            return self.encode_chat([{"role": "user", "content": spec.prompt}])
        return self._illustrated(Prompt(self._encode_raw(spec.prompt), spec.prompt))

    def encode_chat(self, chat: Chat) -> Prompt:
        if self._config.system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": self._config.system}, *chat]
        # A template writes its own special tokens, but LLaVA's leave the BOS to the tokenizer.
        text = self._render(chat)
        token_ids = (
            self._encode_raw(text) if self._eyes else self._tokenize(text, special_tokens=False)
        )
        return self._illustrated(Prompt(self._checked(token_ids), chat[-1]["content"], chat))

    def count(self, text: str) -> int:
        return len(self._tokenize(text, special_tokens=False))

    def clipped(self, prompt: Prompt, length: int) -> list[int]:
        """The first tokens, which others may share; a chat still ends by asking for an answer."""
        ending = self._chat_ending if prompt.chat and 2 * self._chat_ending <= length else 0
        token_ids = prompt.token_ids
        return [*token_ids[: length - ending], *token_ids[len(token_ids) - ending :]]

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

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{self._config.model} has no chat template, which messages and system need. "
                "Give plain prompts, or use an instruction-tuned model."
            )
        return self._tokenizer.render(self._as_the_template_reads(chat))

    def _as_the_template_reads(self, chat: Chat) -> Any:
        if self._eyes is None:
            return chat
        return with_image_marks(chat, len(self._images), self._eyes, self._tokenizer.chat_template)

    def _illustrated(self, prompt: Prompt) -> Prompt:
        """Images whose places the prompt does not mark come first, after any BOS."""
        if not (self._eyes and self._images):
            return prompt
        token, token_ids = self._eyes.token, list(prompt.token_ids)
        if token not in token_ids:
            first = int(token_ids[0] == getattr(self._given_tokenizer, "bos_token_id", None))
            token_ids[first:first] = self._eyes.mark * len(self._images)
        token_ids, images = place_images(token_ids, self._images, token)
        return prompt._replace(token_ids=token_ids, images=images)

    def _encode_raw(self, text: str) -> Sequence[int]:
        token_ids = self._tokenize(text, special_tokens=True)
        wrote_its_own_bos = list(token_ids[:2]) == [self._tokenizer.bos_token_id] * 2
        return self._checked(token_ids[1:] if wrote_its_own_bos else token_ids)

    def _tokenize(self, text: str, special_tokens: bool) -> Sequence[int]:
        if len(text) > LONGEST_REQUEST:  # tokenizing takes a hundred times the text's memory
            raise InputError(
                f"The prompt is over the limit of {LONGEST_REQUEST:,} characters. Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text holds {text[error.start]!a}, which is only half a character. Remove it."
            ) from None
        return self._tokenizer.encode(text, add_special_tokens=special_tokens)

    def _checked(self, token_ids: Sequence[int]) -> Sequence[int]:
        if not token_ids:
            raise InputError("The prompt comes to no tokens. Give the model something to answer.")
        if (highest := max(token_ids)) >= self._vocab_size:
            raise InputError(
                f"Token id {highest} is outside the model's vocabulary. "
                f"Use ids from 0 to {self._vocab_size - 1}, made by this model's tokenizer."
            )
        return token_ids
