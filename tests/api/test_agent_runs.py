"""Tools, schemas and scores from Python and the command line, and what their record explains."""

import json

import pydantic
import pytest

import stepscope
from agent_models import (
    FAMILIES,
    OSLO,
    TOOLS,
    family_tokenizer,
    save_agent_model,
    save_reciting_model,
)
from stepscope import RunConfig
from stepscope.cli import main
from stepscope.config.requests.output import OutputSettings
from stepscope.config.requests.spec import RequestSpec
from stepscope.remote.bodies import _output
from stepscope.serving.api import bodies

pytestmark = pytest.mark.slow
USER = {"role": "user", "content": "Hi"}


class Switch(pydantic.BaseModel):
    model_config = {"extra": "forbid"}
    on: bool


def test_a_report_has_the_calls_and_the_reasoning_apart(tmp_path):
    tokenizer = family_tokenizer("harmony")
    prompt = tokenizer.apply_chat_template([USER], TOOLS, add_generation_prompt=True)["input_ids"]
    model = save_reciting_model(
        tmp_path / "model", tokenizer, len(prompt), FAMILIES["harmony"].reply
    )
    config = RunConfig(model=model, prompts="Hi", tools=TOOLS, device="cpu", prompt_logprobs=1)
    report = stepscope.run(config)
    (request,) = report.requests
    assert (request.text, request.reasoning, request.content) == (
        FAMILIES["harmony"].reply,
        "Hm.",
        "",
    )
    assert [(c.name, json.loads(c.arguments)) for c in request.tool_calls] == [("weather", OSLO)]
    assert len(request.prompt_logprobs) == len(request.prompt_top_logprobs) == len(prompt) - 1
    assert request.ending.startswith("The model ended its answer")
    assert report.table("requests")["tool_calls"][0][0]["name"] == "weather"


def test_a_pydantic_class_is_a_schema_whose_masks_are_a_cause(tiny_model):
    config = RunConfig(model=tiny_model, prompts=["a", "b"], json_schema=Switch, device="cpu")
    report = stepscope.run(config)
    assert all(Switch.model_validate_json(request.content) for request in report.requests)
    causes = report.table("steps")["cause"]
    assert causes.str.contains(r"; grammar masks for \d requests? took ").all()


def test_a_history_may_be_given_in_openais_format():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [USER, {"role": "assistant", "content": None, "tool_calls": [call]}]
    (request,) = RunConfig(requests=[{"messages": chat}]).requests
    assert request == bodies.read_chat({"messages": chat}).call.prompts[0]
    assert RequestSpec.parse(request.model_dump(mode="json")) == request


def test_a_repeat_with_another_switch_renders_its_prompts_anew(tmp_path, capsys):
    model = save_agent_model(tmp_path / "model", "qwen")
    first = stepscope.run(RunConfig(model=model, prompts="Hi", max_tokens=1, device="cpu"))
    off = ["--chat-template-kwargs", '{"enable_thinking": false}']
    assert main(["again", first.id, *off, "--json"]) == 0
    (again,) = json.loads(capsys.readouterr().out)["requests"]
    assert again["prompt_token_ids"] == [*first.requests[0].prompt_token_ids, 258, 259]


def test_a_sweep_varies_a_schema(tiny_model):
    config = RunConfig(model=tiny_model, prompts="a", max_tokens=8, device="cpu")
    stepscope.sweep(config, vary={"json_schema": [None, {"const": 7}]}, repeats=1, warmup=False)
    texts = [stepscope.load(each).requests[0].text.strip() for each in stepscope.runs()["id"]]
    assert len(texts) == 2 and texts.count("7") == 1


def test_a_remote_run_sends_each_setting_as_a_server_reads_it():
    own = {"tools": TOOLS, "tool_choice": "weather", "parallel_tool_calls": False, "max_tokens": 9}
    own |= {"json_schema": {"type": "null"}, "logit_bias": {3: 1}, "stop_token_ids": [4]}
    own |= {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": -1}
    own |= {"chat_template_kwargs": {"a": 1}, "reasoning_effort": "low", "min_tokens": 2}
    settings = OutputSettings.parse(own | {"continue_final_message": True})
    body = json.loads(json.dumps(_output(settings, is_chat=True) | {"messages": [USER]}))
    assert "json_schema" not in body and body["tool_choice"]["function"] == {"name": "weather"}
    assert OutputSettings.parse(bodies.read_chat(body).call.output) == settings


def test_a_preview_finds_the_schemas_that_a_run_would_reject(tiny_model, capsys):
    faulty = {"prompt": "a", "output": {"json_schema": {"type": "text"}}}
    words = ["preview", "--model", str(tiny_model), "--requests"]
    assert main([*words, json.dumps([faulty, {"prompt": "b"}])]) == 0
    assert "1 of the requests would be rejected" in capsys.readouterr().out
    assert main([*words, json.dumps([faulty])]) == 2
    assert "Invalid type: text" in capsys.readouterr().err
