"""Turns a record's fields into a RequestSpec."""

from typing import Any

from pydantic import AliasChoices, Field

from stepscope.config.base import Lenient
from stepscope.config.requests.openai_bodies import (
    OUR_SETTINGS,
    ChatOptions,
    CompletionOptions,
    Options,
    read_chat,
    read_completion,
    read_settings,
)
from stepscope.config.requests.openai_messages import read_messages
from stepscope.config.requests.spec import PROMPT_FORMS, RequestSpec
from stepscope.errors import InputError
from stepscope.workloads.readers.fields import Fields
from stepscope.workloads.readers.layouts import OWN, Layout
from stepscope.workloads.sources.dataset import Skip

SHAREGPT_USERS = ("human", "user")
SHAREGPT_MODELS = ("gpt", "assistant", "chatgpt", "bing", "bard", "model")
SEVERAL_PROMPTS = "prompt holds several prompts. Give each a record of its own."
SPEC_FIELDS = frozenset(RequestSpec.model_fields)


class ShareGptMessage(Lenient):
    speaker: str = Field(validation_alias=AliasChoices("from", "role"))
    text: str | None = Field(None, validation_alias=AliasChoices("value", "content"))


class ShareGptRecord(Lenient):
    conversations: tuple[ShareGptMessage, ...]


class RequestReader:
    def __init__(self, layout: Layout, continues: bool) -> None:
        """`continues` is the run's continue_final_message."""
        self._layout, self._continues = layout, continues
        self.reference_answers = 0
        """How many chats ended in an answer, which was left out."""

    def read(self, fields: Fields) -> RequestSpec | Skip:
        """Consumes `fields`: those left after the prompt must be settings."""
        if self._layout.time_unit:
            prompt = self._lengths(fields)
        elif "body" in fields:
            prompt = _batch_line(fields)
        elif "conversations" in fields:
            prompt = _sharegpt(fields)
        else:
            prompt = self._prompt(fields)
        if isinstance(prompt, Skip):
            return prompt
        spec = {name: fields.pop(name) for name in SPEC_FIELDS.intersection(fields)} | prompt
        if system := fields.pop("system", None):
            _add_system(spec, system)
        if fields:
            spec["output"] = _output(fields) | spec.get("output", {})
        return RequestSpec.parse(spec)

    def _lengths(self, fields: Fields) -> Fields | Skip:
        if not (fields["prompt_length"] and fields["output_length"]):
            return Skip("a length of 0, which marks a failed request")
        if "prefix_ids" in fields:
            fields.setdefault("prefix_id_tokens", self._layout.prefix_id_tokens)
        return {}

    def _prompt(self, fields: Fields) -> Fields | Skip:
        if isinstance(fields.get("prompt"), list):
            items = fields.pop("prompt")
            if isinstance(items[0], str):
                raise InputError(SEVERAL_PROMPTS)
            fields["messages" if isinstance(items[0], dict) else "prompt_token_ids"] = items
        if turns := fields.pop("turns", None):
            if not isinstance(turns, list):
                raise InputError("turns must be a list of the user's messages.")
            return {"prompt": turns[0], "later_turns": turns[1:]}
        if fields.keys().isdisjoint(PROMPT_FORMS):
            if self._layout.name != OWN:
                return Skip("an empty prompt")
            raise InputError("prompt is empty or missing. Give it, messages or prompt_token_ids.")
        if (context := fields.pop("context", None)) and "prompt" in fields:
            fields["prompt"] += f"\n\n{context}"
        return {"messages": self._question(fields)} if "messages" in fields else {}

    def _question(self, fields: Fields) -> list[dict[str, Any]]:
        """The chat without its final reference answer, which many datasets include."""
        chat = read_messages(fields.pop("messages"))
        if any(message["content"] == fields.get("prompt") for message in chat):
            del fields["prompt"]  # many sets repeat the question beside the chat
        continues = fields.get("continue_final_message", self._continues)
        is_meant = continues or fields.get("add_generation_prompt")
        if len(chat) > 1 and chat[-1]["role"].strip().lower() == "assistant" and not is_meant:
            self.reference_answers += 1
            chat.pop()
        return chat


def _sharegpt(fields: Fields) -> Fields | Skip:
    """The first question; the answer that it got sets the output length."""
    messages = ShareGptRecord.parse({"conversations": fields.pop("conversations")}).conversations
    said = [(message.speaker.strip().lower(), message.text or "") for message in messages]
    asked = [n for n, (who, _) in enumerate(said) if who in SHAREGPT_USERS]
    if not asked or not said[asked[0]][1]:
        return Skip("no question from a speaker called human or user")
    first = asked[0]
    if any(who not in ("system", *SHAREGPT_MODELS) for who, _ in said[:first]):
        return Skip("an unknown speaker before the first question")
    answers = [text for who, text in said[first + 1 : first + 2] if who in SHAREGPT_MODELS]
    if not any(answers):
        return Skip("no answer to the first question")
    if system := [text for who, text in said[:first] if who == "system" and text]:
        fields["system"] = "\n\n".join(system)
    return {
        "prompt": said[first][1],
        "recorded_answer": answers[0],
        "later_turns": [said[n][1] for n in asked[1:] if said[n][1]],
    }


def _batch_line(fields: Fields) -> Fields | Skip:
    body, url = fields.pop("body"), fields.pop("url", "/v1/completions")
    if not url.rstrip("/").endswith("/completions"):
        return Skip("not a request for a completion")
    if not isinstance(body, dict):
        raise InputError("body must be an object.")
    # In Parquet every body has the keys of all the others.
    body = {name: value for name, value in body.items() if value is not None}
    prompts, output, options = (read_completion if "prompt" in body else read_chat)(body)
    if len(prompts) > 1:
        raise InputError(SEVERAL_PROMPTS)
    _refuse_choices(options)
    return prompts[0].model_dump(exclude_defaults=True) | {"output": output}


def _add_system(spec: Fields, system: str) -> None:
    """A system message in the chat itself wins."""
    if spec.get("raw") or not ("prompt" in spec or "messages" in spec):
        raise InputError("system needs a chat. Remove it, or give text that is not raw.")
    chat = spec.get("messages") or [{"role": "user", "content": spec.pop("prompt")}]
    if chat[0]["role"].strip().lower() not in ("system", "developer"):
        spec["messages"] = [{"role": "system", "content": system}, *chat]


def _output(settings: Fields) -> dict[str, Any]:
    ours = {name: settings.pop(name) for name in OUR_SETTINGS if name in settings}
    is_chat = isinstance(settings.get("logprobs"), bool) or "top_logprobs" in settings
    output, options = read_settings(settings, ChatOptions if is_chat else CompletionOptions)
    _refuse_choices(options)
    return output | ours


def _refuse_choices(options: Options) -> None:
    if options.n > 1:
        raise InputError("Stepscope cannot apply n in a file. Repeat the request instead.")
