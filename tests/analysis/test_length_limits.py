"""The limit that ends an answer: foretold by the preview, recorded, and put in words."""

import pytest

from recorded_runs import record_run
from stepscope import RunConfig, run
from stepscope.analysis.report import run_report
from stepscope.cli import main
from stepscope.store import open_store
from stepscope.workloads.preview.preview import preview
from stepscope.workloads.preview.wording import cut_short_line
from tiny_models import save_tiny_model

PROMPT = {"prompt_token_ids": list(range(20))}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("short"), max_position_embeddings=40)


@pytest.mark.parametrize(
    ("settings", "limit", "tokens", "words"),
    [
        ({"max_tokens": 12, "kv_tokens": 32}, "max_tokens", 12, "Reached max_tokens after 12"),
        ({"kv_tokens": 32}, "cache", 12, "that is 32, all that the cache holds"),
        ({"kv_tokens": 24, "cache": "static"}, "cache", 4, "that is 24, all that the cache holds"),
        ({"max_length": 25}, "max_length", 5, "that is 25, the run's max_length"),
        ({"max_length": 28, "max_tokens": 9, "clip": True}, "max_length", 8, "Cut short after 8"),
        ({}, "model", 20, "that is 40, the model's limit"),
        ({"requests": [PROMPT | {"output_length": 3}]}, "output_length", 3, "the workload sets"),
        ({"prefill_only": True}, None, 0, "Scored the prompt"),
    ],
)
def test_each_limit_is_foretold_and_named(model, settings, limit, tokens, words):
    config = RunConfig(
        model=model, device="cpu", ignore_eos=True, **{"requests": [PROMPT]} | settings
    )
    (request,) = run(config).requests
    assert (request.finish_reason, request.length_limit) == ("length", limit)
    assert len(request.token_ids) == tokens and words in request.ending
    warning = cut_short_line(preview(config, None, on_gpu=False))
    if limit in ("cache", "max_length", "model"):
        assert warning.startswith(f"The answer may be cut short at {tokens} tokens, because")
    else:
        assert warning is None


def test_the_preview_command_counts_the_answers_that_lack_room(model, capsys):
    prompts = ["--raw", "a" * 9, "b" * 19, "c" * 40]
    assert main(["preview", *prompts, "--model", str(model), "--kv-tokens=32"]) == 0
    expected = "2 of 3 answers may be cut short at 12 to 22 tokens, because the cache holds 32"
    assert expected in capsys.readouterr().out


def test_a_record_that_names_no_limit_is_given_none():
    request = run_report(open_store(), record_run()).requests[0]
    assert (request.length_limit, request.ending) == (
        None,
        "Reached a length limit after 12 tokens.",
    )
