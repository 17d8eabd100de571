"""Replies taken apart, however their text is split, and against transformers' parser."""

import json
import random

import pytest
from transformers.utils.chat_parsing import parse_response

from agent_models import ARGUMENTS, FAMILIES, OSLO, TOOLS
from stepscope.config.requests.chat import ChatSettings
from stepscope.models.replies.formats import ReplyFormat, reply_format
from stepscope.models.replies.parser import parse_reply, parser_for
from stepscope.models.replies.parts import ParsedReply
from stepscope.models.text.chat_template import render_chat

USER = {"role": "user", "content": "Hi"}
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
WEATHER, ALERTS = ("weather", ARGUMENTS), ("weather_alerts", "{}")
TRICKY = json.dumps({"city": '</tool_call> \\"}] <think>'})
PUBLISHED = {
    "start_anchor": "[assistant]",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


def format_of(family, settings, chat=(USER,)):
    template = FAMILIES[family].template
    return reply_format(template, None, settings, chat, render_chat(template, chat, {}, settings))


def parsed(family, text, chat=(USER,), **settings):
    """The same whole, by the character, and in random pieces."""
    settings = ChatSettings.parse({"tools": TOOLS} | settings)
    reply = format_of(family, settings, chat)
    whole, rng = parse_reply(text, reply, settings), random.Random(0)
    for longest in (1, 3, 7, 20):
        parser, parts, start = parser_for(reply, settings), [], 0
        while start < len(text):
            end = start + rng.randint(1, longest)
            parts += parser.read(text[start:end], ended=False)
            start = end
        assert ParsedReply.of(parts + parser.read("", ended=True)) == whole
    return whole.reasoning, whole.content, [(c.name, c.arguments) for c in whole.tool_calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_reply_and_every_beginning_of_it(family):
    text = FAMILIES[family].reply
    assert parsed(family, text) == ("Hm." * ("Hm." in text), "", [WEATHER])
    for end in range(len(text)):
        for name, arguments in parsed(family, text[:end])[2]:
            assert name == "weather" and ARGUMENTS.startswith(arguments)


def tagged(call):
    return f"<tool_call>{call}</tool_call>"


def hermes(arguments, name="weather"):
    return tagged(f'{{"name": "{name}", "arguments": {arguments}}}')


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("qwen", tagged(CALL) + '\n<tool_call>{"name": "weather_alerts"}', [WEATHER, ALERTS]),
        ("qwen", tagged(f'{{"arguments": {ARGUMENTS}, "name": "weather"}}'), [WEATHER]),
        ("qwen", hermes(json.dumps(ARGUMENTS)), [WEATHER]),
        ("qwen", hermes(TRICKY), [("weather", TRICKY)]),
        ("qwen", tagged('{"name": "f", "arguments": {"a": 1'), [("f", '{"a": 1')]),
        ("llama3", f' {{"type": "function", {CALL[1:]}', [WEATHER]),
        ("llama3", CALL + '; {"name": "weather_alerts", "parameters": {}}', [WEATHER, ALERTS]),
        ("mistral_list", f'[TOOL_CALLS] [{CALL}, {{"name": "weather_alerts"}}]', [WEATHER, ALERTS]),
        ("mistral_ids", "[TOOL_CALLS]weather_alerts[ARGS]{}" * 2, [ALERTS, ALERTS]),
        ("harmony", " to=functions.weather_alerts<|channel|>commentary<|message|>{}", [ALERTS]),
    ],
)
def test_the_ways_in_which_models_call(family, text, calls):
    assert parsed(family, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", "  Plain <b> text. \n"),
        ("qwen", "Use the <tool_call> tag, or <think>."),
        ("qwen", tagged("{oops}")),
        ("llama3", '{"name": "Ann", "parameters": {}} is JSON'),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral_ids", "[TOOL_CALLS] and no more"),
        ("harmony", "no header at all"),
    ],
)
def test_what_is_no_call_stays_as_it_was_written(family, text):
    assert parsed(family, text) == ("", text, [])


def test_content_may_come_before_a_call():
    assert parsed("qwen", f"Wait.\n\n{tagged(CALL)}\n") == ("", "Wait.", [WEATHER])
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    assert parsed("harmony", preamble + FAMILIES["harmony"].reply) == ("Hm.", "Wait.", [WEATHER])
    assert parsed("harmony", "<|channel|>final<|message|>Rain.<|return|>") == ("", "Rain.", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '  12\n"x"\n', '  12\n"x"\n'),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"const": "123"}, "123", "123"),
        ({"$ref": "#/$defs/text"}, "123", "123"),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
    ],
)
def test_an_xml_argument_takes_the_type_of_its_schema(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"text": {"type": "string"}}}
    tools = [{"name": "f", "parameters": parameters}]
    reply = f"</think><tool_call><function=f><parameter=x>\n{text}\n</parameter></function>"
    ((_, arguments),) = parsed("qwen_xml", reply, tools=tools)[2]
    assert json.loads(arguments) == {"x": value}


def test_the_settings_and_the_prompt_say_what_to_look_for():
    two, thought = f"<tool_call>{CALL}</tool_call>" * 2, "<think>a</think>b"
    assert parsed("qwen", two, parallel_tool_calls=False) == ("", "", [WEATHER])
    assert parsed("qwen", two, tools=None) == ("", two, [])
    assert parsed("qwen", thought) == ("a", "b", [])
    assert parsed("qwen", thought, reasoning_effort="none") == ("", thought, [])
    for begun, expected in (("<think>So", (" a", "b", [])), ("So", ("", " a</think>b", []))):
        chat = [USER, {"role": "assistant", "content": begun}]
        assert parsed("qwen", " a</think>b", chat, continue_final_message=True) == expected


def test_arguments_stream_before_their_call_ends():
    settings = ChatSettings(tools=TOOLS)
    parser = parser_for(format_of("qwen", settings), settings)
    parts = parser.read('<tool_call>\n{"name": "weather", "arguments": {"city": "Os', ended=False)
    assert parts == [("name", "weather"), ("arguments", '{"city": "Os')]


def test_transformers_reads_the_same():
    text = f"<think>\nHm.\n</think>On it.<tool_call>\n{CALL}\n</tool_call>"
    theirs = parse_response(text, PUBLISHED, prefix="")
    assert [call["function"]["arguments"] for call in theirs["tool_calls"]] == [OSLO]
    assert parsed("qwen", text) == (theirs["reasoning_content"], theirs["content"], [WEATHER])


def test_an_unknown_format_is_read_by_the_checkpoints_description_if_it_has_one():
    settings, template = ChatSettings(tools=TOOLS), "{{ tools }}<tool_call><arg_key>"
    reply = reply_format(template, PUBLISHED, settings, [USER], "[user]Hi[assistant]<think>")
    whole = parse_reply(f"Hm.</think>On it.<tool_call>{CALL}</tool_call>", reply, settings)
    assert (whole.reasoning, whole.content) == ("Hm.", "On it.")
    assert [(call.name, call.arguments) for call in whole.tool_calls] == [WEATHER]
    broken = "Hi <tool_call>{oops}</tool_call> and more"
    assert parse_reply(broken, ReplyFormat(response_template=PUBLISHED), settings).content == broken

    assert reply_format(template, None, settings, [USER], "") is None
    forced = reply_format(template, PUBLISHED, settings.changed(tool_choice="required"), [USER], "")
    assert forced == ReplyFormat(calls="hermes")
