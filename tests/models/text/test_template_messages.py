"""Tool history for templates that would drop or refuse some of it."""

import re

from agent_models import FAMILIES, TOOLS
from stepscope.config.requests.chat import ChatSettings
from stepscope.models.text.chat_template import render_chat
from stepscope.models.text.template_messages import template_messages

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
CALLS = [{"id": f"call_{n}", "name": f"f{n}", "arguments": f'{{"n": {n}}}'} for n in (1, 2)]
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Wait.", "tool_calls": CALLS},
    {"role": "tool", "content": "two", "tool_call_id": "call_2"},
    {"role": "tool", "content": "one", "tool_call_id": "call_1"},
]


def rendered(template, chat=CHAT, **given):
    settings = ChatSettings.parse(given)
    return render_chat(template, template_messages(chat, settings, template), {}, settings)


def test_a_template_without_tools_gets_them_and_their_history_as_text():
    listing, _, rest = rendered(PLAIN, tools=TOOLS).partition("Hi[assistant]")
    assert listing.startswith("[user]You can call") and '"name": "weather_alerts"' in listing
    assert rest == (
        'Wait.\n<tool_call>\n{"name": "f1", "arguments": {"n": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "f2", "arguments": {"n": 2}}\n</tool_call>[user]'
        "<tool_response>\ntwo\n</tool_response>\n<tool_response>\none\n</tool_response>"
    )
    assert rendered(PLAIN, CHAT[2:3]) == "[tool]two"


def test_a_template_that_lists_tools_and_drops_calls_gets_only_the_calls_as_text():
    text = rendered("{{ tools | length }}" + PLAIN, tools=TOOLS)
    assert text.startswith("2[user]Hi[assistant]Wait.\n<tool_call>") and text.endswith("[tool]one")


def test_for_one_call_a_message_each_call_goes_before_its_result():
    for family in ("llama3", "harmony"):
        text = rendered(FAMILIES[family].template)
        assert re.findall(r"f\d|one|two|Wait", text) == ["f2", "two", "Wait", "f1", "one"]


def test_mistrals_ids_have_nine_characters_and_still_pair_up():
    text = rendered(FAMILIES["mistral_ids"].template)
    first, second = re.findall(r"\[CALL_ID\]([a-z0-9]{9})\[ARGS\]", text)
    assert f"[tool]{second}two[tool]{first}one" in text


def test_a_tool_gets_the_optional_parts_that_its_template_reads():
    template = "{{ tools[1].function.description + '.' }}{{ tools[1].function.parameters.type }}"
    assert rendered(template, CHAT[:1], tools=TOOLS) == ".object"
    assert rendered("{{ tools[1].function }}", CHAT[:1], tools=TOOLS) == str(TOOLS[1]["function"])


def test_a_continued_message_is_trimmed_only_if_its_template_trims():
    chat = [CHAT[0], {"role": "assistant", "content": "So "}]
    for ending, expected in (("}}END", "So "), ("| trim }}END", "So")):
        template = f"{{{{ messages[-1].content {ending}"
        assert rendered(template, chat, continue_final_message=True) == expected


def test_arguments_that_were_cut_off_do_not_end_the_chat():
    chat = [CHAT[0], CHAT[1] | {"tool_calls": [CALLS[0] | {"arguments": '{"city": "Os'}]}]
    assert '<parameter=invalid_json>\n{"city": "Os' in rendered(FAMILIES["qwen_xml"].template, chat)
