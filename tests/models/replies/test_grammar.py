"""What each family's grammar allows, and what a model with random weights makes of it."""

import json
from calendar import monthrange
from functools import cache
from itertools import product

import jsonschema
import pytest

from agent_models import FAMILIES, TOOLS, VOCAB_SIZE, WEATHER, save_agent_model
from engine_runs import run_engine
from stepscope.analysis.replies import reply_of
from stepscope.config import RunConfig
from stepscope.config.requests.output import OutputSettings
from stepscope.errors import InputError
from stepscope.models.replies.constraints import AnyModelsGrammars, Grammars
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.workloads.encoding import PromptEncoder
from tiny_models import EOS

pytestmark = pytest.mark.slow
STRICT = [{"function": WEATHER | {"strict": True}}]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda family: save_agent_model(tmp_path_factory.mktemp("agent"), family))


def allows(folder, text, **settings):
    tokenizer, settings = ModelTokenizer(folder), OutputSettings.parse(settings)
    encoder = PromptEncoder(RunConfig(prompts="a"), tokenizer, VOCAB_SIZE, 4096)
    prompt = encoder.encode_chat([{"role": "user", "content": "Hi"}], settings)
    grammars = Grammars(tokenizer, VOCAB_SIZE, frozenset([EOS]))
    matcher = grammars.matcher(settings, prompt.reply_format).deep_copy()
    return matcher.consume_tokens([*tokenizer.encode(text, add_special_tokens=False), EOS])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_own_way_of_calling_and_of_answering_is_allowed(model_of, family):
    model, call = model_of(family), FAMILIES[family].reply
    before = {"harmony": "<|channel|>final<|message|>", "qwen_xml": "Hm.</think>"}.get(family, "")
    texts = (
        call,
        call.replace("2\n<", "12\n<").replace(": 2", ": 12"),
        f"{before}Rain.",
        f"{before}7",
    )

    def allowed(tools=TOOLS, **settings):
        return [allows(model, text, tools=tools, **settings) for text in texts]

    assert allowed(tool_choice="required") == [True, False, False, False]
    assert allowed(tool_choice="weather") == [True, False, False, False]
    assert allowed(tool_choice="weather_alerts") == [False] * 4
    assert allowed(tool_choice="none") == [False, False, True, True]
    assert allowed(STRICT) == [True, False, True, True]
    assert allowed(json_schema={"type": "integer"}) == [True, False, False, True]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_is_made_and_follows_its_schema(model_of, family):
    tokenizer = ModelTokenizer(model_of(family))
    ends = tokenizer.encode("</think>[/THINK]<|end|>", add_special_tokens=False)
    soon = {token: 8 for token in ends if token > EOS}
    settings = {"temperature": 1, "max_tokens": 400, "logit_bias": soon, "tools": TOOLS}
    settings |= {"tool_choice": "required", "parallel_tool_calls": False}
    settings |= {"reasoning_effort": "none"} if family == "hermes" else {}
    facts = run_engine(model_of(family), ["Hi"] * 6, **settings)
    for index, end in facts.ends.items():
        reply = reply_of(facts.requests[index], end.text)
        (call,) = reply.tool_calls
        assert (end.finish_reason, reply.content) == ("eos", "")
        schema = WEATHER["parameters"] if call.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema)


def test_only_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(model_of):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    tool, text = {"name": "f", "parameters": unique}, '{"name": "f", "parameters": {"a": [1]}}'
    assert allows(model_of("llama3"), text, tools=[tool], tool_choice="f")
    with pytest.raises(InputError, match=r"tool f cannot be enforced.*uniqueItems"):
        allows(model_of("llama3"), text, tools=[*TOOLS, tool | {"strict": True}])


def test_white_space_is_bounded_and_a_schema_cannot_relax_the_rules(model_of):
    model, schema = model_of("llama3"), {"type": "array"}
    assert allows(model, "[\n    1,\n    2\n]", json_schema=schema)
    assert not allows(model, "[1,\n\n2]", json_schema=schema)
    relaxed = schema | {"uniqueItems": True, "x-guidance": {"lenient": True}}
    with pytest.raises(InputError, match="json_schema cannot be enforced"):
        allows(model, "[]", json_schema=relaxed)


@pytest.mark.parametrize(("kind", "time"), [("date", ""), ("date-time", "T23:59:01.5+02:00")])
def test_a_date_is_one_that_exists(kind, time):
    settings = OutputSettings(json_schema={"type": "string", "format": kind})
    start = AnyModelsGrammars().matcher(settings, None)
    for year, month, day in product(
        (0, 4, 1900, 2000, 2023, 2024), range(14), (0, 1, *range(28, 33))
    ):
        exists = year > 0 and 0 < month < 13 and 0 < day <= monthrange(year, month)[1]
        text = f'"{year:04}-{month:02}-{day:02}{time}"'.encode()
        assert start.deep_copy().consume_tokens(list(text)) == exists, text
