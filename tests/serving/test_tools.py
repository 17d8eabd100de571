"""Tool calls and reasoning through the official client, in each family's format."""

import json

import jsonschema
import openai
import pydantic
import pytest

from agent_models import (
    ARGUMENTS,
    FAMILIES,
    OSLO,
    TOOLS,
    WEATHER,
    family_tokenizer,
    save_agent_model,
    save_reciting_model,
)
from api_servers import MODEL, api_server

pytestmark = pytest.mark.slow
USER = {"role": "user", "content": "Hello"}
CALLS = [
    {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}},
    {"id": "call_2", "type": "function", "function": {"name": "weather_alerts", "arguments": "{}"}},
]
HISTORY = [
    USER | {"name": "ann"},
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
    {"role": "tool", "tool_call_id": "call_2", "content": "None."},
]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    model = save_agent_model(tmp_path_factory.mktemp("model"), "qwen")
    with api_server(tmp_path_factory.mktemp("api"), model, "--max-length", 2048) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def template_tokens(family, chat, **options):
    options = {"add_generation_prompt": True} | options
    return family_tokenizer(family).apply_chat_template(chat, **options)["input_ids"]


def streamed(api, **asked):
    """The message as the client puts it together."""
    with api.client.chat.completions.stream(model=MODEL, messages=[USER], **asked) as stream:
        return stream.until_done().current_completion_snapshot


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "hermes"])
def test_a_call_is_parsed_whole_and_streamed(tmp_path, family):
    reply, length = FAMILIES[family].reply, len(template_tokens(family, [USER], tools=TOOLS))
    model = save_reciting_model(tmp_path / "model", family_tokenizer(family), length, reply)
    with api_server(tmp_path, model, "--temperature", 0) as api:
        for choice in ("auto", "required"):
            asked = {"tools": TOOLS, "tool_choice": choice, "n": 2}
            whole, joined = api.chat(**asked), streamed(api, **asked)
            assert whole.usage.prompt_tokens == length
            for each in (*whole.choices, *joined.choices):
                assert (calls_of(each), each.finish_reason) == ([("weather", OSLO)], "tool_calls")
                assert not each.message.content
                assert getattr(each.message, "reasoning", "") == "Hm." * ("Hm." in reply)
            assert len({each.message.tool_calls[0].id for each in whole.choices}) == 2
        (cut,) = api.chat(tools=TOOLS, max_tokens=whole.usage.completion_tokens // 2 - 9).choices
        assert cut.finish_reason == "length"


def test_history_names_and_switches_reach_the_template_as_in_transformers(api):
    parsed = [
        c | {"function": c["function"] | {"arguments": json.loads(c["function"]["arguments"])}}
        for c in CALLS
    ]
    chat = [HISTORY[0], HISTORY[1] | {"content": "", "tool_calls": parsed}, *HISTORY[2:]]
    begun = [USER, {"role": "assistant", "content": "The sky "}]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    off = {"enable_thinking": False}
    for messages, extra, expected in [
        (HISTORY, {"tools": TOOLS}, template_tokens("qwen", chat, tools=TOOLS)),
        ([USER], {"chat_template_kwargs": off}, template_tokens("qwen", [USER], **off)),
        (
            [USER],
            {"reasoning_effort": "low"},
            template_tokens("qwen", [USER], reasoning_effort="low"),
        ),
        (begun, continued, template_tokens("qwen", begun, **continued)),
    ]:
        reply = api.client.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=1, extra_body=extra
        )
        request = api.recorded_end(reply).request
        assert api.reader.requests(request, request + 1)[0].prompt_token_ids == expected
        counted = api.http.post("/tokenize", json={"messages": messages, **extra}).json()
        assert (counted["tokens"], counted["count"]) == (expected, reply.usage.prompt_tokens)


def test_a_named_call_is_enforced_and_parses_into_the_clients_own_class(api):
    named = {"type": "function", "function": {"name": "weather"}}
    reply = api.chat(tools=TOOLS, tool_choice=named, n=8, seed=0, reasoning_effort="none")
    for choice in reply.choices:
        ((name, arguments),) = calls_of(choice)
        assert name == "weather"
        jsonschema.validate(arguments, WEATHER["parameters"])

    class Switch(pydantic.BaseModel):
        on: bool

    tools = [openai.pydantic_function_tool(Switch)]
    asked = {"tools": tools, "tool_choice": "required", "reasoning_effort": "none", "seed": 0}
    (choice,) = api.client.chat.completions.parse(model=MODEL, messages=[USER], **asked).choices
    assert {type(c.function.parsed_arguments) for c in choice.message.tool_calls} == {Switch}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "clock"}, "not among the tools"),
        ({"tools": TOOLS * 2}, "Two tools are called weather"),
        ({"json_schema": {}, "continue_final_message": True}, "holds for a whole message"),
    ],
)
def test_what_makes_no_sense_is_refused(api, asked, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.chat(extra_body=asked)


def test_a_completion_takes_no_tools(api):
    refusal = api.http.post("/v1/completions", json={"prompt": "a", "tools": TOOLS})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tools")


def test_calls_that_could_not_be_read_are_refused_unless_a_grammar_writes_them(tmp_path):
    model = save_agent_model(tmp_path / "model", "qwen")
    (model / "chat_template.jinja").write_text("{{ tools | length }}{# <tool_call><arg_key> #}")
    with api_server(tmp_path, model) as api:
        with pytest.raises(openai.BadRequestError, match="cannot read this model's own tool calls"):
            api.chat(tools=TOOLS)
        (choice,) = api.chat(tools=TOOLS[1:], tool_choice="required", seed=0).choices
        assert calls_of(choice)[0] == ("weather_alerts", {})
