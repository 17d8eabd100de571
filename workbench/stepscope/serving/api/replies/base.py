"""What the replies to a completion and to a chat share: their events, usage and prompt scores."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any

from stepscope.config.requests.openai_bodies import Options
from stepscope.models.text.token_text import TokenTexts
from stepscope.serving.api.active_call import ActiveCall, Delta
from stepscope.serving.api.errors import ApiError
from stepscope.serving.link import Ready
from stepscope_storage.run_file.rows import TokenRow

Document = dict[str, Any]
MIN_LOGPROB = -9999.0  # JSON has no infinity
# In ASCII, because clients that read events by the line take U+2028 and others for a line's end.
_JSON = json.JSONEncoder(separators=(",", ":"))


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
        self._begun: set[int] = set()

    async def whole(self) -> str:
        deltas = [delta async for delta in self._active.deltas()]
        # Writing out a prompt's scores can take seconds, for which no stream should wait.
        if self._active.call.wants_prompts:
            return await asyncio.to_thread(self._whole, deltas)
        return self._whole(deltas)

    async def events(self) -> AsyncIterator[str]:
        try:
            async for delta in self._active.deltas():
                if self._active.call.wants_prompts and delta.choice not in self._begun:
                    yield await asyncio.to_thread(self._events, delta)
                else:
                    yield self._events(delta)
        except ApiError as error:
            yield self._event(error.document)
            return
        if self._options.stream_options.include_usage:
            yield self._event({**self._head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _whole(self, deltas: list[Delta]) -> str:
        choices = list(map(self._choice, deltas))
        return self._encode(
            {**self._head, "choices": choices, "usage": self._usage(), **self._extras()}
        )

    def _events(self, delta: Delta) -> str:
        """An opening waits for the first token, so that no load generator takes it for one."""
        opening = "" if delta.choice in self._begun else "".join(self._opening(delta.choice))
        return opening + self._chunk(self._choice(delta))

    def _chunk(self, choice: Document, **extras: Any) -> str:
        chunk, wanted = {**self._head, "choices": [choice], **extras}, self._options.stream_options
        if wanted.include_usage:
            chunk["usage"] = self._usage() if wanted.continuous_usage_stats else None
        return self._event(chunk)

    def _event(self, document: Document) -> str:
        return f"data: {self._encode(document)}\n\n"

    def _encode(self, document: Document) -> str:
        """Scores go through the slower encoder, which lets other threads have the GIL."""
        if self._active.call.wants_prompts:
            return "".join(_JSON.iterencode(document))
        return _JSON.encode(document)

    def _choice(self, delta: Delta) -> Document:
        fields = self._fields(delta, "".join(map(self._text, delta.tokens)))
        self._generated += len(delta.tokens)
        self._begun.add(delta.choice)
        return {"index": delta.choice, "finish_reason": delta.finish_reason, **fields}

    def _text(self, token: TokenRow) -> str:
        """Without a tokenizer it is the id: load generators time only chunks that have text."""
        return token.text if self._tokenizer else self._token_texts.text_of(token.token_id)

    def _usage(self) -> Document:
        prompt = self._active.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._active.cached_tokens},
        }

    def _prompt_logprobs(self, choice: int) -> Document:
        """In vLLM's format: for each token but the first, it and the top ones, by their ids."""
        if self._options.prompt_logprobs is None:
            return {}
        scored, count = self._active.scored_prompts[choice], self._options.prompt_logprobs
        tokens = self._active.acceptance.prompts[choice].token_ids[1:]
        listed: list[Document | None] = [None]
        for token, logprob, rank, top in zip(tokens, *scored[1:], strict=True):
            ranked = {each: (score, n) for n, (each, score) in enumerate(top[:count], 1)}
            scores = ({token: (logprob, rank)} | ranked).items()
            listed.append({str(each): self._ranked(each, *score) for each, score in scores})
        return {"prompt_logprobs": listed}

    def _ranked(self, token: int, logprob: float, rank: int) -> Document:
        text = self._token_texts.text_of(token)
        return {"logprob": max(logprob, MIN_LOGPROB), "rank": rank, "decoded_token": text}

    def _opening(self, choice: int) -> Iterator[str]:
        """The events before a choice's first tokens."""
        yield from ()

    def _extras(self) -> Document:
        """Further keys of a whole reply."""
        return {}

    @abstractmethod
    def _fields(self, delta: Delta, text: str) -> Document: ...
