"""What a JSON object means in each layout. Other tools' layouts may carry keys that we pass by."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import ConfigDict, Field, NonNegativeInt

from stepscope.errors import InputError
from stepscope.request import PROMPT_FORMS, RequestSpec
from stepscope.settings import Settings
from stepscope.workloads.readers.records import Read, length_request, own_request
from stepscope.workloads.source import Skip

Fields = dict[str, Any]

# Any other unknown key in our own layout is refused, because it may be a misspelled setting.
LABELS = ("id", "request_id", "custom_id", "prompt_id", "name", "category", "source", "metadata")
SHAREGPT_USERS = ("human", "user")
SHAREGPT_MODELS = ("gpt", "assistant", "chatgpt", "bing", "bard", "model")
OPENAI_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos")
# These change the answer or the work, so they cannot be passed by. Each has its neutral value.
OPENAI_UNSUPPORTED = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "tools": [],
    "response_format": {"type": "text"},
}


class Foreign(Settings):
    model_config = ConfigDict(extra="ignore")


class MooncakeLine(Foreign):
    timestamp: float = 0
    input_length: NonNegativeInt
    output_length: NonNegativeInt
    hash_ids: tuple[int, ...] = ()


class MtBenchLine(Foreign):
    turns: tuple[str, ...] = Field(min_length=1)


class ShareGptMessage(Foreign):
    speaker: str = Field(alias="from")
    value: str | None = None


class ShareGptRecord(Foreign):
    conversations: tuple[ShareGptMessage, ...] | None


class OpenAiPart(Foreign):
    type: str
    text: str = ""


class OpenAiMessage(Foreign):
    role: str
    content: str | tuple[OpenAiPart, ...] | None = None

    def plain(self) -> dict[str, str]:
        if isinstance(self.content, str):
            return {"role": self.role, "content": self.content}
        if self.content is None:
            raise InputError("A message has no content. Give it some text, or leave it out.")
        if other := next((part.type for part in self.content if part.type != "text"), None):
            raise InputError(f"A message has a part of type {other!r}. Keep only text parts.")
        return {"role": self.role, "content": "\n".join(part.text for part in self.content)}


class OpenAiChat(Foreign):
    messages: tuple[OpenAiMessage, ...]


class OpenAiLine(Foreign):
    url: str = "/v1/completions"
    body: Fields


def _own(fields: Fields) -> Read:
    return own_request({key: fields[key] for key in fields if key not in LABELS}), None


def _mooncake(fields: Fields) -> Read:
    line = MooncakeLine.parse(fields)
    request = length_request(line.input_length, line.output_length, line.hash_ids)
    return request, line.timestamp / 1000


def _mt_bench(fields: Fields) -> Read:
    first, *later = MtBenchLine.parse(fields).turns
    return RequestSpec.parse({"prompt": first, "later_turns": later}), None


def _sharegpt(fields: Fields) -> Read:
    """The first question; the answer that it got sets the output length."""
    messages = ShareGptRecord.parse(fields).conversations or ()
    said = [(message.speaker.strip().lower(), message.value or "") for message in messages]
    asked = [n for n, (who, _) in enumerate(said) if who in SHAREGPT_USERS]
    if not asked or not said[asked[0]][1]:
        return Skip("no question from a speaker called human or user"), None
    first = asked[0]
    if any(who not in ("system", *SHAREGPT_MODELS) for who, _ in said[:first]):
        return Skip("an unknown speaker before the first question"), None
    answers = [text for who, text in said[first + 1 : first + 2] if who in SHAREGPT_MODELS]
    if not any(answers):
        return Skip("no answer to the first question"), None
    request: Fields = {
        "recorded_answer": answers[0],
        "later_turns": [said[n][1] for n in asked[1:] if said[n][1]],
    }
    if said[0][0] == "system" and said[0][1]:
        chat = (("system", said[0][1]), ("user", said[first][1]))
        request["messages"] = [{"role": role, "content": text} for role, text in chat]
    else:
        request["prompt"] = said[first][1]
    return RequestSpec.parse(request), None


def _openai_batch(fields: Fields) -> Read:
    line = OpenAiLine.parse(fields)
    if not line.url.rstrip("/").endswith("/completions"):
        return Skip("not a request for a completion"), None
    body = {name: value for name, value in line.body.items() if value is not None}
    for name, neutral in OPENAI_UNSUPPORTED.items():
        if body.get(name, neutral) != neutral:
            raise InputError(f"Stepscope cannot apply {name}. Remove it from the body.")
    request = {name: body.get(name) for name in OPENAI_SETTINGS}
    request["max_tokens"] = body.get("max_completion_tokens", body.get("max_tokens"))
    logprobs = body.get("logprobs", False)
    if logprobs is not False:
        request["logprobs"] = body.get("top_logprobs", 0) if logprobs is True else logprobs
    return own_request({**request, **_openai_prompt(body)}), None


def _openai_prompt(body: Fields) -> Fields:
    if "prompt" not in body:
        return {"messages": [message.plain() for message in OpenAiChat.parse(body).messages]}
    prompt = body["prompt"]
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise InputError("prompt holds several prompts. Give each a line of its own.")
        prompt = prompt[0]
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    return {"prompt": prompt, "raw": True}


class Layout(NamedTuple):
    name: str
    keys: tuple[str, ...]
    """Any of these marks the layout."""
    read: Callable[[Fields], Read]


LAYOUTS = (
    Layout("ShareGPT", ("conversations",), _sharegpt),
    Layout("OpenAI batch", ("body",), _openai_batch),
    Layout("Stepscope JSON Lines", PROMPT_FORMS, _own),
    Layout("MT-Bench", ("turns",), _mt_bench),
    Layout("Mooncake trace", ("input_length", "hash_ids"), _mooncake),
)


def find_layout(fields: Fields) -> Layout:
    for layout in LAYOUTS:
        if any(key in fields for key in layout.keys):
            return layout
    if {"custom_id", "response"} <= fields.keys():
        raise InputError("These are the results of an OpenAI batch. Give its input file.")
    raise InputError(
        f"There is no prompt among the keys {', '.join(map(repr, list(fields)[:8]))}. Give prompt, "
        "messages or prompt_token_ids, or a ShareGPT, OpenAI batch, MT-Bench or Mooncake file."
    )
