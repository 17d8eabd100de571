"""Answers in OpenAI's two formats, whole or as a stream of events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any

from stepscope.config.openai_bodies import Options
from stepscope.engine.detokenizer import Detokenizer
from stepscope.models.text.token_text import TokenTexts
from stepscope.serving.api.errors import ApiError
from stepscope.serving.api.exchange import Exchange, Piece
from stepscope.serving.api.offsets import Offsets
from stepscope.serving.link import Ready
from stepscope_storage.run_file.rows import TokenRow

Document = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity
# In ASCII, because clients that read events by the line take U+2028 and others for a line's end.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, exchange: Exchange, options: Options, ready: Ready, token_texts: TokenTexts
    ) -> None:
        self._exchange, self._options, self._token_texts = exchange, options, token_texts
        self._tokenizer = ready.tokenizer
        self._head = {
            # Its end is the request's number in the record.
            "id": f"{self.id_prefix}-{secrets.token_hex(8)}-{exchange.requests.start}",
            "object": self.chunk_kind if options.stream else self.whole_kind,
            "created": int(time.time()),
            "model": ready.model_names[0],
        }
        self._generated = 0
        self._characters: Counter[int] = Counter()
        """Of each choice that has begun."""

    async def whole(self) -> str:
        choices = [self._choice(piece) async for piece in self._exchange.pieces()]
        return _encode({**self._head, "choices": choices, "usage": self._usage()})

    async def events(self) -> AsyncIterator[str]:
        wanted = self._options.stream_options
        try:
            async for piece in self._exchange.pieces():
                chunk: Document = {**self._head, "choices": [self._choice(piece)]}
                if wanted.include_usage:
                    chunk["usage"] = self._usage() if wanted.continuous_usage_stats else None
                yield _event(chunk)
        except ApiError as error:
            yield _event(error.document)
            return
        if wanted.include_usage:
            yield _event({**self._head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece) -> Document:
        text = "".join(map(self._text, piece.tokens))
        content = self._content(piece, text)
        self._generated += len(piece.tokens)
        self._characters[piece.choice] += len(text)
        return {
            "index": piece.choice,
            **content,
            "logprobs": self._logprobs(piece) if "logprobs" in self._exchange.call.output else None,
            "finish_reason": piece.finish_reason,
        }

    def _text(self, token: TokenRow) -> str:
        """Without a tokenizer it is the id: load generators time only chunks that have text."""
        return token.text if self._tokenizer else self._token_texts.text_of(token.token_id)

    def _usage(self) -> Document:
        prompt = self._exchange.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
        }

    @abstractmethod
    def _content(self, piece: Piece, text: str) -> Document: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Document | None: ...


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, piece: Piece, text: str) -> Document:
        return {"text": text}

    def _logprobs(self, piece: Piece) -> Document | None:
        sent, ended = self._characters[piece.choice], bool(piece.finish_reason)
        if not (placed := self._offsets[piece.choice].place(piece.tokens, sent, ended)):
            return None
        tokens, offsets = zip(*placed, strict=True)
        return {
            "tokens": [self._token_texts.text_of(token.token_id) for token in tokens],
            "token_logprobs": [max(token.logprob, LEAST_LOGPROB) for token in tokens],
            "top_logprobs": list(map(self._likeliest, tokens)),
            "text_offset": offsets,
        }

    @cached_property
    def _offsets(self) -> list[Offsets]:
        tokenizer = self._tokenizer
        return [
            Offsets(self._token_texts, Detokenizer(tokenizer, context) if tokenizer else None)
            for context in self._exchange.contexts
        ]

    def _likeliest(self, token: TokenRow) -> dict[str, float]:
        """In this format, the token that was drawn is always among them."""
        pairs = [*(token.top_logprobs or ()), (token.token_id, token.logprob)]
        return {self._token_texts.text_of(each): max(score, LEAST_LOGPROB) for each, score in pairs}


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, piece: Piece, text: str) -> Document:
        role = {} if piece.choice in self._characters else {"role": "assistant"}
        return {"delta" if self._options.stream else "message": {**role, "content": text}}

    def _logprobs(self, piece: Piece) -> Document | None:
        content = [
            {
                **self._scored(token.token_id, token.logprob),
                "top_logprobs": [self._scored(*other) for other in token.top_logprobs or ()],
            }
            for token in piece.tokens
        ]
        return {"content": content} if content else None

    def _scored(self, token: int, logprob: float) -> Document:
        return {
            "token": self._token_texts.text_of(token),
            "logprob": max(logprob, LEAST_LOGPROB),
            "bytes": list(self._token_texts.bytes_of(token)),
        }


def _event(document: Document) -> str:
    return f"data: {_encode(document)}\n\n"
