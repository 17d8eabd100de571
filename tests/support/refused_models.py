"""A model that a run refuses must be refused by its preview too, in the same words."""

import pytest

from engine_runs import run_engine
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.workloads.preview.preview import preview

ASKED = {"requests": [{"prompt_token_ids": [1, 2, 3]}], "max_tokens": 2, "logprobs": 5}


def predicted(model, **settings):
    return preview(RunConfig.parse({"model": model, **ASKED, **settings}), None, False).fit


def assert_refused(model, named, **settings):
    with pytest.raises(InputError, match=named) as refusal:
        run_engine(model, **ASKED, **settings)
    assert predicted(model, **settings).problem == str(refusal.value)
