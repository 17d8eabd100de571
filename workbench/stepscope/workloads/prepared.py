"""A request as the engine receives it."""

from dataclasses import dataclass
from typing import NamedTuple

from llguidance import LLMatcher

from stepscope.config.requests.chat import Chat
from stepscope.config.requests.output import OutputSettings
from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.vision.images import PlacedImage
from stepscope_storage.run_file.rows import LengthLimit, RequestRow

Kept = list[tuple[int, int] | None]
"""For each message, or for a raw prompt: the range of its characters that was kept, if any."""


class Cut(NamedTuple):
    """How a prompt was clipped."""

    room: int
    """The most tokens that it could keep."""
    kept: Kept | None
    """None if its token ids were cut, and not its text."""


def continued(chat: Chat, answer: str, message: str) -> Chat:
    """The chat with its answer and the next message. The template writes the answer's space."""
    reply = {"role": "assistant", "content": answer.removeprefix(" ")}
    return [*chat, reply, {"role": "user", "content": message}]


@dataclass(frozen=True)
class PreparedRequest:
    index: int
    """Its index in the input, from 0. A conversation's turns are neighbours."""
    prompt_token_ids: list[int]
    """Empty for a request that will not run, if its tokens were not all made or read."""
    settings: OutputSettings
    """`max_tokens` is always set."""
    prompt: str | None
    """The raw prompt or the chat's last message."""
    messages: Chat | None
    """The chat, if the chat template was used."""
    arrival_s: float
    error: str | None
    """Why it is rejected."""
    clipped: bool = False
    """Its prompt or its answer was shortened to fit."""
    images: tuple[PlacedImage, ...] = ()
    length_limit: LengthLimit = "max_tokens"
    """What set `max_tokens`."""
    cut: Cut | None = None
    logits_from: int = 0
    """The first position of its prompt whose logits are kept, if any are."""
    cache_salt: bytes = b""
    """It shares cached blocks only with requests that have the same."""
    reply_format: ReplyFormat | None = None
    matcher: LLMatcher | None = None
    """Its grammar, which other requests may share."""

    @property
    def row(self) -> RequestRow:
        settings = dict(self.settings, clipped=self.clipped, length_limit=self.length_limit)
        if self.cut:
            settings["cut"] = self.cut._asdict()
        if self.reply_format:
            settings["reply_format"] = self.reply_format.model_dump(exclude_defaults=True)
        return RequestRow(self.index, self.messages, self.prompt, self.prompt_token_ids, settings)
