"""The reply to a chat, with its reasoning and its tool calls apart from its content."""

import secrets
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stepscope.config.requests.chat import PLAIN_CHAT, ChatSettings
from stepscope.config.requests.openai_messages import openai_call
from stepscope.models.replies.parser import parser_for
from stepscope.models.replies.parts import Call, ParsedReply, Parser
from stepscope.serving.api.active_call import Delta
from stepscope.serving.api.replies.base import MIN_LOGPROB, Document, Reply


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls = Counter[int]()
        self._parsers: list[Parser] = []
        if reply_format := self._active.acceptance.reply_format:
            output = self._active.call.output
            given = {name: output[name] for name in ChatSettings.model_fields if name in output}
            settings = PLAIN_CHAT.model_copy(update=given)
            self._parsers = [parser_for(reply_format, settings) for _ in self._active.requests]

    def _opening(self, choice: int) -> Iterator[str]:
        """The role comes alone: the openai client lists a first chunk's logprobs twice."""
        delta = {"role": "assistant", "content": ""}
        fields = {"index": choice, "delta": delta, "logprobs": None, "finish_reason": None}
        yield self._chunk(fields, **({} if self._begun else self._prompt_logprobs(choice)))

    def _extras(self) -> Document:
        return self._prompt_logprobs(0)

    def _fields(self, delta: Delta, text: str) -> Document:
        message = self._parsed(delta, text) if self._parsers else {"content": text}
        fields: Document = {"logprobs": self._logprobs(delta)}
        if delta.finish_reason == "stop" and self._calls[delta.choice]:
            fields["finish_reason"] = "tool_calls"
        if self._options.stream:
            return {"delta": message, **fields}
        return {"message": {"role": "assistant", "content": None, **message}, **fields}

    def _parsed(self, delta: Delta, text: str) -> Document:
        """The reasoning has vLLM's name, and the one that DeepSeek's clients read."""
        reply = ParsedReply.of(self._parsers[delta.choice].read(text, bool(delta.finish_reason)))
        message: Document = {}
        if reply.reasoning:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), reply.reasoning)
        if reply.tool_calls:
            message["tool_calls"] = [self._call(delta.choice, call) for call in reply.tool_calls]
        return message | {"content": reply.content} if reply.content or not message else message

    def _call(self, choice: int, call: Call) -> Document:
        written: Document = {"function": {"arguments": call.arguments}}
        if call.name:  # or else it goes on with the last
            self._calls[choice] += 1
            written = openai_call({"id": f"call_{secrets.token_hex(12)}", **vars(call)})
        return {"index": self._calls[choice] - 1, **written} if self._options.stream else written

    def _logprobs(self, delta: Delta) -> Document | None:
        if not (delta.tokens and "logprobs" in self._active.call.output):
            return None
        content = [
            {
                **self._scored(token.token_id, token.logprob),
                "top_logprobs": [self._scored(*other) for other in token.top_logprobs or ()],
            }
            for token in delta.tokens
        ]
        return {"content": content}

    def _scored(self, token: int, logprob: float) -> Document:
        return {
            "token": self._token_texts.text_of(token),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": list(self._token_texts.bytes_of(token)),
        }
