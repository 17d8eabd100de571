"""The API's process. Its arguments are two inherited sockets: the link, and the listener."""

import asyncio
import gc
import socket
import sys

import uvicorn
from prometheus_client import disable_created_metrics

from stepscope.serving.api.app import make_app
from stepscope.serving.api.engine_client import EngineClient
from stepscope.serving.link import LinkToEngine, Ready

# Longer than clients keep an idle connection, so that none is closed just as it is used again.
KEEP_ALIVE_S = 75


class LinkedServer(uvicorn.Server):
    """Lives as long as the engine, and does without uvicorn's ten wake-ups a second."""

    def __init__(self, engine: EngineClient) -> None:
        config = uvicorn.Config(
            make_app(engine),
            log_level="warning",
            ws="none",
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._engine = engine

    async def main_loop(self) -> None:
        await self._engine.listen()


async def main(link_descriptor: int, listener_descriptor: int) -> None:
    link, listener = LinkToEngine(link_descriptor), socket.socket(fileno=listener_descriptor)
    # Until the model is warm, clients wait in the listener's backlog.
    if isinstance(ready := await link.receive(), Ready):
        await LinkedServer(EngineClient(ready, link)).serve([listener])


if __name__ == "__main__":
    disable_created_metrics()  # type: ignore[no-untyped-call]
    gc.freeze()  # a full collection would walk all the libraries, and stall every stream
    asyncio.run(main(*map(int, sys.argv[1:])))
