"""A stand-in server with known pacing, for remote.py. It prints its port.

python benchmarks/paced_server.py [together]

A request's first token comes FIRST_S after its body, and the others GAP_S apart. With `together`,
all streams keep to one beat, as an engine's steps make them. A token's text is the times at which
its request came and at which it left, by perf_counter, which a machine's processes share.
It is written on bare sockets, so that it costs less than the client that it measures.
"""

import asyncio
import json
import math
import re
import sys
import time

FIRST_S, GAP_S = 0.1, 0.02
MODELS = b'{"data": [{"id": "paced"}]}'
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class Paced(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.received = transport, b""

    def data_received(self, data: bytes) -> None:
        self.received += data
        head, blank, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not blank or (length and len(body) < int(length[1])):
            return
        self.came, self.received = time.perf_counter(), b""
        if not body:
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(MODELS), MODELS)
            )
            return
        self.tokens, loop = json.loads(body)["max_tokens"], asyncio.get_running_loop()
        self.transport.write(STREAM)
        due = loop.time() + FIRST_S
        due = math.ceil(due / GAP_S) * GAP_S if "together" in sys.argv else due
        loop.call_at(due, self.send, due, 1)

    def send(self, due: float, count: int) -> None:
        reason = '"length"' if count == self.tokens else "null"
        choice = (
            f'{{"text": "{self.came:.6f} {time.perf_counter():.6f}", "finish_reason": {reason}}}'
        )
        events = f'data: {{"choices": [{choice}]}}\n\n'
        if count == self.tokens:
            events += f'data: {{"usage": {{"completion_tokens": {count}}}}}\n\ndata: [DONE]\n\n'
        else:
            asyncio.get_running_loop().call_at(due + GAP_S, self.send, due + GAP_S, count + 1)
        end = b"0\r\n\r\n" * (count == self.tokens)
        self.transport.write(b"%x\r\n%s\r\n%s" % (len(events), events.encode(), end))


async def main() -> None:
    server = await asyncio.get_running_loop().create_server(Paced, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
