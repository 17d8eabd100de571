"""The route and the body of each request, in OpenAI's format."""

import base64
import secrets
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from stepscope.config.requests.chat import TOOL_CHOICES, Chat, ChatSettings
from stepscope.config.requests.openai_bodies import OUTPUT_SETTINGS, Body
from stepscope.config.requests.openai_messages import openai_message
from stepscope.config.requests.output import OutputSettings
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope.remote.server import LLAMA_CPP, Server
from stepscope.workloads.prepared import PreparedRequest

# Sent only where they are set: OpenAI's own API refuses most of them.
_OPTIONAL = [name for name in OUTPUT_SETTINGS if name not in ("temperature", "json_schema")]
_DEFAULTS = OutputSettings()
OPENING_TOKENS, OPENING_CHARACTERS = 16, 64


class Bodies:
    """One run's, which must not find in the prefix cache what an earlier run left there."""

    def __init__(self, server: Server, images: Sequence[ImageFile]) -> None:
        self._server, self._images = server, list(map(_image_part, images))
        self._openings: set[int] = set()
        self._shared: Body = {"model": server.model, "stream": True}
        self._shared["stream_options"] = {"include_usage": True}
        if server.engine.has_vllm_options:
            self._shared["stream_options"]["continuous_usage_stats"] = True
            self._shared["cache_salt"] = secrets.token_urlsafe(32)

    def of(self, request: PreparedRequest) -> tuple[str, Body]:
        body = self._shared | _output(request.settings, is_chat=bool(request.messages))
        if self._server.engine is LLAMA_CPP:  # it has no salt
            body["cache_prompt"] = self._opens_like_another(request)
        if request.messages:
            return "/chat/completions", body | {"messages": self._with_images(request.messages)}
        return "/completions", body | {"prompt": request.prompt or request.prompt_token_ids}

    def _opens_like_another(self, request: PreparedRequest) -> bool:
        text = request.messages[0]["content"] if request.messages else request.prompt or ""
        opening = hash((text[:OPENING_CHARACTERS], *request.prompt_token_ids[:OPENING_TOKENS]))
        is_known = opening in self._openings
        self._openings.add(opening)
        return is_known

    def _with_images(self, chat: Chat) -> Sequence[Body]:
        chat = list(map(openai_message, chat))
        if not self._images:
            return chat
        first = next((message for message in chat if message["role"] == "user"), chat[0])
        parts = [*self._images, {"type": "text", "text": first["content"]}]
        return [{**message, "content": parts} if message is first else message for message in chat]


def _output(settings: OutputSettings, is_chat: bool) -> Body:
    """The temperature is always sent, since a server's default is not ours."""
    body: Body = {"max_tokens": settings.max_tokens, "temperature": settings.temperature}
    for name in _OPTIONAL:
        applies = is_chat or name not in ChatSettings.model_fields
        if applies and (value := getattr(settings, name)) != getattr(_DEFAULTS, name):
            body[name] = value
    if settings.tool_choice not in TOOL_CHOICES:
        body["tool_choice"] = {"type": "function", "function": {"name": settings.tool_choice}}
    if settings.continue_final_message:
        body["add_generation_prompt"] = False
    if settings.json_schema is not None:
        named = {"name": "answer", "schema": settings.json_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if settings.temperature:
        body["seed"] = settings.seed
    if (count := settings.logprobs) is not None:
        body |= {"logprobs": True, "top_logprobs": count} if is_chat else {"logprobs": count}
    return body


def _image_part(file: ImageFile) -> dict[str, Any]:
    """As our own engine would see it, and without its metadata."""
    encoded = BytesIO()
    open_image(file).save(encoded, "PNG", icc_profile=None)
    url = f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
