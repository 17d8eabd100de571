"""An OpenAI-compatible server on loopback, whose every answer a test scripts."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

MODEL = "stand-in"


class Stream:
    """One request, and the means to answer it."""

    def __init__(self, request, body, number):
        self.request, self.body, self.number = request, body, number
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

    async def raw(self, data):
        await self.response.prepare(self.request)
        await self.response.write(data)

    async def event(self, document):
        await self.raw(f"data: {json.dumps(document)}\n\n".encode())

    async def text(self, text, finish=None, **more):
        content = {"delta": {"content": text}} if "messages" in self.body else {"text": text}
        await self.event({"choices": [{**content, "finish_reason": finish}], **more})

    async def finish(self, tokens, reason="length", **usage):
        await self.text("", reason)
        prompt = self.body.get("prompt")
        length = len(prompt) if isinstance(prompt, list) else 7
        counts = {"prompt_tokens": length, "completion_tokens": tokens, **usage}
        await self.event({"choices": [], "usage": counts})
        await self.raw(b"data: [DONE]\n\n")

    def drop(self):
        self.request.transport.close()


async def plain_answer(stream, wait_s=0.0):
    for position in range(stream.body["max_tokens"]):
        await asyncio.sleep(wait_s)
        await stream.text(f"w{position} ")
    await stream.finish(stream.body["max_tokens"])


@dataclass
class StandIn:
    answer: object = plain_answer
    """Takes a Stream. It may return a response of its own instead."""
    model: dict = field(default_factory=lambda: {"id": MODEL})
    routes: dict = field(default_factory=dict)
    """By path: a function of the request's JSON that returns a response."""
    url: str = ""
    bodies: list = field(default_factory=list)
    times: list = field(default_factory=list)
    seen: list = field(default_factory=list)
    """The path and the Authorization header of everything that came."""
    in_flight: int = 0
    peak_in_flight: int = 0

    async def handle(self, request):
        self.seen.append((request.path, request.headers.get("Authorization")))
        body = await request.json() if request.can_read_body else None
        if request.path in self.routes:
            return self.routes[request.path](body)
        if request.path == "/v1/models":
            return web.json_response({"data": [self.model]})
        if not request.path.endswith("/completions"):
            return web.Response(status=404)
        stream = Stream(request, body, len(self.bodies))
        self.bodies.append(body)
        self.times.append(time.perf_counter())
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            own = await self.answer(stream)
        finally:
            self.in_flight -= 1
        return stream.response if own is None else own


@contextmanager
def standing_in(answer=plain_answer, **options):
    stand_in, loop = StandIn(answer, **options), asyncio.new_event_loop()

    async def start():
        server = web.Server(stand_in.handle, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return runner

    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    stand_in.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield stand_in
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
