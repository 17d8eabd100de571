"""Responses in OpenAI's completion and chat formats, whole or as server-sent events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any

from stepscope.config.openai_bodies import Options
from stepscope.engine.detokenizer import HALF_CHARACTER, Detokenizer
from stepscope.models.text.token_text import TokenTexts
from stepscope.serving.api.active_call import ActiveCall, Delta
from stepscope.serving.api.errors import ApiError
from stepscope.serving.link import Ready
from stepscope_storage.run_file.rows import TokenRow

Document = dict[str, Any]
MIN_LOGPROB = -9999.0  # JSON has no infinity
# In ASCII, because clients that read events by the line take U+2028 and others for a line's end.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, active: ActiveCall, options: Options, ready: Ready, token_texts: TokenTexts
    ) -> None:
        self._active, self._options, self._token_texts = active, options, token_texts
        self._tokenizer = ready.tokenizer
        self._head = {
            # Its end is the request's number in the record.
            "id": f"{self.id_prefix}-{secrets.token_hex(8)}-{active.requests.start}",
            "object": self.chunk_kind if options.stream else self.whole_kind,
            "created": int(time.time()),
            "model": ready.model_names[0],
        }
        self._generated = 0
        self._characters: Counter[int] = Counter()
        """The characters sent so far, for each choice that has begun."""

    async def whole(self) -> str:
        choices = [self._choice(delta) async for delta in self._active.deltas()]
        return _encode({**self._head, "choices": choices, "usage": self._usage()})

    async def events(self) -> AsyncIterator[str]:
        wanted = self._options.stream_options
        try:
            async for delta in self._active.deltas():
                chunk: Document = {**self._head, "choices": [self._choice(delta)]}
                if wanted.include_usage:
                    chunk["usage"] = self._usage() if wanted.continuous_usage_stats else None
                yield _event(chunk)
        except ApiError as error:
            yield _event(error.document)
            return
        if wanted.include_usage:
            yield _event({**self._head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, delta: Delta) -> Document:
        text = "".join(map(self._text, delta.tokens))
        content = self._content(delta, text)
        self._generated += len(delta.tokens)
        self._characters[delta.choice] += len(text)
        return {
            "index": delta.choice,
            **content,
            "logprobs": self._logprobs(delta) if "logprobs" in self._active.call.output else None,
            "finish_reason": delta.finish_reason,
        }

    def _text(self, token: TokenRow) -> str:
        """Without a tokenizer it is the id: load generators time only chunks that have text."""
        return token.text if self._tokenizer else self._token_texts.text_of(token.token_id)

    def _usage(self) -> Document:
        prompt = self._active.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
        }

    @abstractmethod
    def _content(self, delta: Delta, text: str) -> Document: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Document | None: ...


class TextOffsets:
    """A completion's `text_offset`. A token's `text` cannot tell: stop strings hold some back."""

    def __init__(self, token_texts: TokenTexts, detokenizer: Detokenizer | None) -> None:
        self._token_texts, self._detokenizer = token_texts, detokenizer
        self._length = 0
        self._waiting: deque[tuple[TokenRow, int]] = deque()

    def resolve(self, tokens: list[TokenRow], sent: int, ended: bool) -> list[tuple[TokenRow, int]]:
        """The tokens so far whose offsets are certain, once `sent` characters have gone out.

        Those that a stop string cut off begin at the end of the text.
        """
        self._waiting += [(token, self._start_of(token.token_id)) for token in tokens]
        resolved = []
        while self._waiting and (ended or self._waiting[0][1] <= sent):
            token, offset = self._waiting.popleft()
            resolved.append((token, min(offset, sent)))
        return resolved

    def _start_of(self, token: int) -> int:
        detokenizer, own = self._detokenizer, self._token_texts.text_of(token)
        begun, text = (detokenizer.pending, detokenizer.push(token)) if detokenizer else ("", own)
        start = self._length + len(begun.rstrip(HALF_CHARACTER))
        self._length += len(text)
        # Invalid bytes before it come out only now.
        return self._length - len(own) if own and text.endswith(own) else start


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta, text: str) -> Document:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Document | None:
        sent, ended = self._characters[delta.choice], bool(delta.finish_reason)
        if not (resolved := self._offsets[delta.choice].resolve(delta.tokens, sent, ended)):
            return None
        tokens, offsets = zip(*resolved, strict=True)
        return {
            "tokens": [self._token_texts.text_of(token.token_id) for token in tokens],
            "token_logprobs": [max(token.logprob, MIN_LOGPROB) for token in tokens],
            "top_logprobs": list(map(self._top_logprobs, tokens)),
            "text_offset": offsets,
        }

    @cached_property
    def _offsets(self) -> list[TextOffsets]:
        tokenizer = self._tokenizer
        return [
            TextOffsets(self._token_texts, Detokenizer(tokenizer, context) if tokenizer else None)
            for context in self._active.contexts
        ]

    def _top_logprobs(self, token: TokenRow) -> dict[str, float]:
        """In this format, the sampled token is always among the top logprobs."""
        pairs = [*(token.top_logprobs or ()), (token.token_id, token.logprob)]
        return {self._token_texts.text_of(each): max(score, MIN_LOGPROB) for each, score in pairs}


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta, text: str) -> Document:
        role = {} if delta.choice in self._characters else {"role": "assistant"}
        return {"delta" if self._options.stream else "message": {**role, "content": text}}

    def _logprobs(self, delta: Delta) -> Document | None:
        content = [
            {
                **self._scored(token.token_id, token.logprob),
                "top_logprobs": [self._scored(*other) for other in token.top_logprobs or ()],
            }
            for token in delta.tokens
        ]
        return {"content": content} if content else None

    def _scored(self, token: int, logprob: float) -> Document:
        return {
            "token": self._token_texts.text_of(token),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": list(self._token_texts.bytes_of(token)),
        }


def _event(document: Document) -> str:
    return f"data: {_encode(document)}\n\n"
