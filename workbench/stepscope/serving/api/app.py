"""The routes of the OpenAI-compatible API."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version

from prometheus_client.exposition import choose_encoder
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from stepscope.access import Guard
from stepscope.config.requests.openai_bodies import Body
from stepscope.models.text.token_text import TokenTexts
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.serving.api.bodies import (
    Detokenize,
    ParsedBody,
    TokenizeText,
    read_as,
    read_chat,
    read_completion,
)
from stepscope.serving.api.engine_client import EngineClient
from stepscope.serving.api.errors import ApiError, stopping
from stepscope.serving.api.replies.base import Reply
from stepscope.serving.api.replies.chat import ChatReply
from stepscope.serving.api.replies.completion import CompletionReply
from stepscope.serving.link import Ready, Tokenize

MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES = 4 * 2**20, 32 * 2**20


def make_app(engine: EngineClient) -> Starlette:
    ready = engine.ready
    token_texts = TokenTexts(ready.tokenizer.backend_tokenizer if ready.tokenizer else None)
    model_info = {
        "id": ready.model_names[0],
        "object": "model",
        "created": int(time.time()),
        "owned_by": "stepscope",
        "max_model_len": ready.max_length,
    }

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model_info]})

    async def model(request: Request) -> Response:
        _check_model(request.path_params["name"], ready)
        return JSONResponse(model_info)

    async def health(_: Request) -> Response:
        return Response() if engine.connected else stopping().response

    async def release(_: Request) -> Response:
        return JSONResponse({"version": version("stepscope")})

    async def tokenize(request: Request) -> Response:
        body = _parsed(await _read_body(request, ready))
        if "messages" in body:
            if body.get("add_special_tokens") is False:  # as for any chat
                del body["add_special_tokens"]
            call, options = read_chat(body)
            _check_model(options.model, ready)
            tokens = await engine.tokenize(Tokenize(call.prompts, call.output))
        else:
            asked = read_as(TokenizeText, body)
            encode, special = _tokenizer(asked.model, ready).encode, asked.add_special_tokens
            _check_size(len(asked.prompt), MAX_BODY_BYTES)
            tokens = await asyncio.to_thread(encode, asked.prompt, add_special_tokens=special)
        return JSONResponse(
            {"count": len(tokens), "max_model_len": ready.max_length, "tokens": tokens}
        )

    async def detokenize(request: Request) -> Response:
        asked = read_as(Detokenize, _parsed(await _read_body(request, ready)))
        backend = _tokenizer(asked.model, ready).backend_tokenizer
        if (highest := max(asked.tokens, default=0)) >= backend.get_vocab_size():
            raise ApiError(f"Token id {highest} is outside the vocabulary.", param="tokens")
        (text,) = await asyncio.to_thread(backend.decode_batch, [asked.tokens], False)
        return JSONResponse({"prompt": text})

    async def reset_prefix_cache(_: Request) -> Response:
        await engine.reset_prefix_cache()
        return JSONResponse({"success": True})

    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(engine.metrics.registry), media_type=media_type)

    completions = Completions(engine, token_texts, read_completion, CompletionReply)
    chats = Completions(engine, token_texts, read_chat, ChatReply)
    return Starlette(
        routes=[
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/chat/completions", chats, methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/health", health),
            Route("/version", release),
            Route("/tokenize", tokenize, methods=["POST"]),
            Route("/detokenize", detokenize, methods=["POST"]),
            Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"]),
            Route("/metrics", metrics),
        ],
        middleware=[Middleware(Guard, access=ready.access, refusal=_refusal)],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error_response),
    )


@dataclass(frozen=True)
class Completions:
    """An ASGI app, not a function, so that it sees its response through to the end."""

    engine: EngineClient
    token_texts: TokenTexts
    read: Callable[[Body], ParsedBody]
    reply: type[Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(reply: Reply, streams: bool) -> None:
            if streams:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                stream = StreamingResponse(reply.events(), 200, headers, "text/event-stream")
                await stream.stream_response(send)
            else:
                whole = Response(await reply.whole(), media_type="application/json")
                await whole(scope, receive, send)

        with suppress(ClientDisconnect):
            data = await _read_body(Request(scope, receive), self.engine.ready)
            received_at = time.perf_counter()
            call, options = self.read(_parsed(data))
            call = call._replace(received_at=received_at)
            _check_model(options.model, self.engine.ready)
            async with self.engine.submit(call, options.stream) as active:
                reply = self.reply(active, options, self.engine.ready, self.token_texts)
                await _until_disconnect(
                    asyncio.create_task(respond(reply, options.stream)), receive
                )


async def _until_disconnect(responding: asyncio.Task[None], receive: Receive) -> None:
    """The body has been read, so `receive` returns only when the client disconnects."""
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if responding.done():
            responding.result()
    finally:
        responding.cancel()
        disconnect.cancel()


async def _read_body(request: Request, ready: Ready) -> bytearray:
    limit = MAX_BYTES_WITH_IMAGES if ready.takes_images else MAX_BODY_BYTES
    data, stated = bytearray(), int(request.headers.get("content-length", 0))
    _check_size(stated, limit)
    async for chunk in request.stream():
        data += chunk
        _check_size(len(data), limit)
    return data


def _parsed(data: bytearray) -> Body:
    try:
        body = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"The body is over {limit >> 20} MiB. Send less.", 413)


def _tokenizer(model: str | None, ready: Ready) -> ModelTokenizer:
    _check_model(model, ready)
    if not ready.tokenizer:
        raise ApiError("The model has no tokenizer.")
    return ready.tokenizer


def _check_model(name: str | None, ready: Ready) -> None:
    if name and name not in ready.model_names:
        raise ApiError(
            f"There is no model {name!r} here. Ask for {ready.model_names[0]!r}.",
            HTTPStatus.NOT_FOUND,
            param="model",
            code="model_not_found",
        )


def _refusal(message: str, status: int) -> Response:
    return ApiError(message, status).response


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response
    if isinstance(error, HTTPException):
        return _refusal(
            f"There is no {request.method} {request.url.path}. "
            "POST to /v1/completions or /v1/chat/completions.",
            error.status_code,
        )
    return _refusal("The server failed. Its terminal says why.", HTTPStatus.INTERNAL_SERVER_ERROR)
