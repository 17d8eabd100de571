"""The engine's side of a server reads its clients' calls beside the loop."""

import os
import socket
import threading
from multiprocessing.connection import Connection
from types import SimpleNamespace

from stepscope.config.requests.spec import RequestSpec
from stepscope.serving.clients import Clients
from stepscope.serving.link import Answer, LinkToApi, Question, Tokenize, Tokenized
from waiting import PATIENCE_S


def test_a_chat_whose_images_are_being_read_holds_up_no_text():
    images_read = threading.Event()

    def tokenize(asked):
        if asked.prompts[0].has_images:
            images_read.wait()
        return Tokenized([])

    engine_end, api_end = socket.socketpair()
    with engine_end, api_end, Connection(os.dup(api_end.fileno())) as api:
        Clients(LinkToApi(engine_end)).open(SimpleNamespace(tokenize=tokenize))
        for number, images in enumerate([[{"at": 0, "url": "data:image/png;base64,"}], []]):
            chat = RequestSpec(messages=[{"role": "user", "content": "Hi", "images": images}])
            api.send(Question(number, Tokenize([chat], {})))
        text_was_answered = api.poll(PATIENCE_S)
        images_read.set()
        assert text_was_answered
        assert [api.recv(), api.recv()] == [Answer(1, Tokenized([])), Answer(0, Tokenized([]))]
