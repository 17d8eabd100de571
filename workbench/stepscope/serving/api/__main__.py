"""The API's process. Its arguments are two inherited sockets: the link, and the listener."""

import asyncio
import gc
import socket
import sys
from collections.abc import AsyncIterator

import uvicorn
from prometheus_client import disable_created_metrics

from stepscope.serving.api.app import make_app
from stepscope.serving.api.switchboard import Switchboard
from stepscope.serving.link import Ready, ToApi, messages_from_engine

# Longer than clients keep an idle connection, so that none is closed just as it is used again.
KEEP_ALIVE_S = 75


class LinkedServer(uvicorn.Server):
    """Lives as long as the engine, and does without uvicorn's ten wake-ups a second."""

    def __init__(self, board: Switchboard, messages: AsyncIterator[ToApi]) -> None:
        config = uvicorn.Config(
            make_app(board),
            log_level="warning",
            ws="none",
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._board, self._messages = board, messages

    async def main_loop(self) -> None:
        await self._board.listen(self._messages)


async def main(link: socket.socket, listener: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=link)
    messages = messages_from_engine(reader)
    # Until the model is warm, clients wait in the listener's backlog.
    if isinstance(ready := await anext(messages, None), Ready):
        await LinkedServer(Switchboard(ready, writer), messages).serve([listener])


if __name__ == "__main__":
    disable_created_metrics()  # type: ignore[no-untyped-call]
    gc.freeze()  # while a full collection walked the libraries, the link would fill and stall steps
    asyncio.run(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
