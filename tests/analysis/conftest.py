from contextlib import ExitStack

import pytest

import stepscope
from stepscope.store import open_store


@pytest.fixture
def run_tiny(tiny_model):
    """Runs the real engine on (prompt length, output length) pairs; gives reader and setup."""

    def run(*lengths, shared=0, **settings):
        requests = [
            {
                "prompt_token_ids": [255] * shared + [index] * (prompt - shared),
                "output": {"max_tokens": output},
            }
            for index, (prompt, output) in enumerate(lengths)
        ]
        settings = {"model": tiny_model, "device": "cpu", "ignore_eos": True} | settings
        report = stepscope.run(stepscope.RunConfig.parse(settings | {"requests": requests}))
        return readers.enter_context(open_store().reader(report.id).connected()), report.setup

    with ExitStack() as readers:
        yield run
