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
        return open_store().reader(report.id), open_store().run(report.id).setup

    return run
