"""LangChain and lm-eval against a server of the first-run model. `make test-clients` runs it."""

import json
from typing import Literal

import lm_eval
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from lm_eval.tasks import TaskManager

from api_servers import MODEL, api_server
from stepscope.config.groups import FIRST_RUN_MODEL

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a large blue whale"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 °C"]),
    ("Two plus two makes", ["four", "22", "five, most days"]),
    ("A żółw is Polish for a", ["turtle", "table", "tree 🌳"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    ("The sun rises in the", ["east", "west", "cellar"]),
    ("Bees make", ["honey", "milk", "trouble for the\nwhole town"]),
    ("It rained all day. " * 30 + "The street was", ["wet", "dry", "on fire"]),
]


class Person(pydantic.BaseModel):
    """Somebody whom the text names."""

    name: str
    age: int
    mood: Literal["happy", "sad"]


@tool
def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It rains in {city}."


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    with api_server(folder, FIRST_RUN_MODEL, "--prefix-cache", "--max-length", 2048) as running:
        yield running


@pytest.fixture
def chat(api):
    asked = {"temperature": 0, "max_tokens": 120, "max_retries": 0}
    return ChatOpenAI(base_url=f"{api.url}/v1", api_key="any", model=MODEL, **asked)


def test_langchain_calls_a_tool_and_sends_its_result_back(chat):
    question = HumanMessage("What is the weather in Oslo?")
    caller = chat.bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    asked = caller.invoke([question])
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})

    first, *chunks = caller.stream([question])
    assert [each["args"] for each in sum(chunks, first).tool_calls] == [call["args"]]

    answer = chat.bind_tools([weather]).invoke([question, asked, weather.invoke(call)])
    assert answer.content and answer.usage_metadata["input_token_details"]["cache_read"] > 0


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(chat, method):
    person = chat.with_structured_output(Person, method=method).invoke("Ann is 31, and happy.")
    print(f"\n{method}: {person!r}")
    assert isinstance(person, Person)


def log_likelihoods(folder, backend, **arguments):
    results = lm_eval.simple_evaluate(
        backend,
        arguments,
        tasks=["everyday"],
        task_manager=TaskManager(include_path=str(folder), include_defaults=False),
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
    )
    samples = sorted(results["samples"]["everyday"], key=lambda sample: sample["doc_id"])
    return list(
        zip(*(each for sample in samples for each in sample["filtered_resps"]), strict=True)
    )


def test_lm_eval_gets_the_log_likelihoods_of_its_transformers_backend(api, tmp_path):
    data = tmp_path / "everyday.jsonl"
    data.write_text("".join(json.dumps({"q": q, "choices": c}) + "\n" for q, c in QUESTIONS))
    task = {
        "task": "everyday",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{q}}",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "everyday.yaml").write_text(json.dumps(task))
    theirs, their_greedy = log_likelihoods(
        tmp_path, "hf", pretrained=FIRST_RUN_MODEL, dtype="float32"
    )
    url = f"{api.url}/v1/completions"
    ours, our_greedy = log_likelihoods(
        tmp_path, "local-completions", model=FIRST_RUN_MODEL, base_url=url
    )
    worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"\n{len(ours)} log-likelihoods differ by at most {worst:.1e}")
    assert len(ours) == 24 and worst < 1e-3
    assert our_greedy == their_greedy and any(our_greedy)
