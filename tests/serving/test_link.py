"""The link between the engine and the API, with messages far larger than a socket's buffer."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from stepscope.serving.link import LinkToApi, LinkToEngine, Refused, Withdrawal
from waiting import PATIENCE_S

LARGE = "x" * 2**22


@pytest.fixture
def ends():
    engine_end, api_end = socket.socketpair()
    with engine_end, api_end:
        yield engine_end, api_end


def run_api(ends, scenario):
    """In a thread of its own: after a browser test, this one has a running event loop."""

    async def main():
        await scenario(LinkToEngine(os.dup(ends[1].fileno())))

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(asyncio.run, main()).result(PATIENCE_S)
        finally:
            ends[1].shutdown(socket.SHUT_RDWR)


def test_both_sides_can_send_before_either_reads_and_order_is_kept(ends):
    engine = LinkToApi(ends[0])
    to_engine = [Withdrawal([number] * 2**18) for number in range(3)]
    to_api = [Refused(LARGE, str(number)) for number in range(3)]

    async def scenario(api):
        for message in to_engine:
            api.send(message)
        for message in to_api:
            engine.send(message)  # holds up the event loop, as a busy API would
        assert list(islice(engine.messages(), 3)) == to_engine
        ends[0].shutdown(socket.SHUT_RDWR)
        assert [await api.receive() for _ in range(4)] == [*to_api, None]

    run_api(ends, scenario)


def test_half_a_message_stalls_no_event_loop_and_the_engines_death_is_noticed(ends):
    sender, receiver = socket.socketpair()
    with sender, receiver:
        LinkToApi(sender).send(Refused("cut short"))
        ends[0].sendall(receiver.recv(4096)[:-1])

    async def scenario(api):
        receiving = asyncio.create_task(api.receive())
        await asyncio.sleep(0)
        assert not receiving.done()
        ends[0].close()
        assert await receiving is None

    run_api(ends, scenario)


def test_the_apis_death_ends_the_engines_messages_and_fails_no_send(ends):
    engine = LinkToApi(ends[0])
    ends[1].close()
    engine.send(Refused(LARGE))
    assert list(engine.messages()) == []
