"""Every layout in every container, and the rules that they share."""

import json

import pytest

from stepscope.errors import InputError
from stepscope.serving.api import bodies
from stepscope.serving.api.errors import ApiError
from workload_files import WRITERS, batch, lines, specs, traced

CODE = '  def f(x):\n\treturn "żółw", x\n    '
USER, SYSTEM = {"role": "user", "content": CODE}, {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "No."}
SHAREGPT = [{"from": "human", "value": CODE}, {"from": "gpt", "value": "No."}]
# A record, the layout's name, its request, and the columns that are passed by.
TEXT_LAYOUTS = [
    (
        {"task_id": "t/0", "prompt": CODE, "max_tokens": 8, "top_p": 0.5, "stop": " Q:"},
        None,
        {"prompt": CODE, "output": {"max_tokens": 8, "top_p": 0.5, "stop": [" Q:"]}},
        ["task_id"],
    ),
    ({"prompt": CODE, "output_tokens": 5}, None, {"prompt": CODE, "output_length": 5}, []),
    ({"prompt_token_ids": [4, 5]}, None, {"prompt_token_ids": [4, 5]}, []),
    ({"messages": [SYSTEM, USER, ANSWER]}, None, {"messages": [SYSTEM, USER]}, []),
    ({"prompt": CODE, "messages": [USER, ANSWER]}, None, {"messages": [USER]}, []),
    (
        {"conversation": [USER, ANSWER, USER, ANSWER]},
        "chats",
        {"messages": [USER, ANSWER, USER]},
        [],
    ),
    (
        {"prompt": CODE, "completion": "x"},
        "prompt and completion",
        {"prompt": CODE},
        ["completion"],
    ),
    ({"question": CODE, "answer": "4"}, "question and answer", {"prompt": CODE}, ["answer"]),
    (
        {"question": CODE, "system_prompt": "Be brief."},
        "question and answer",
        {"messages": [SYSTEM, USER]},
        [],
    ),
    ({"instruction": CODE, "input": "", "output": "x"}, "Alpaca", {"prompt": CODE}, ["output"]),
    ({"instruction": "Mend.", "input": CODE}, "Alpaca", {"prompt": f"Mend.\n\n{CODE}"}, []),
    (
        {"text": CODE, "input_length": 9, "output_length": 5},
        "texts",
        {"prompt": CODE, "output_length": 5},
        ["input_length"],
    ),
    ({"turns": [CODE, "Why?"]}, "MT-Bench", {"prompt": CODE, "later_turns": ["Why?"]}, []),
    (
        {"system": "Be brief.", "conversations": SHAREGPT},
        "ShareGPT",
        {"messages": [SYSTEM, USER], "recorded_answer": "No."},
        [],
    ),
    ({"conversations": [USER, ANSWER]}, "ShareGPT", {"prompt": CODE, "recorded_answer": "No."}, []),
    (
        batch(messages=[USER], top_k=-1),
        "OpenAI batch",
        {"messages": [USER], "output": {"top_k": 0}},
        ["custom_id", "method"],
    ),
]
# The columns of the time and the two lengths, others, two times 30 s apart, and their unit.
TRACES = {
    "Azure trace": (
        ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
        {},
        ("2024-03-15 23:59:45", "2024-03-16 00:00:15"),
        "dates",
    ),
    "BurstGPT trace": (("Timestamp", "Request tokens", "Response tokens"), {}, (5, 35), "seconds"),
    "Vidur trace": (
        ("arrived_at", "num_prefill_tokens", "num_decode_tokens"),
        {},
        (0.5, 30.5),
        "seconds",
    ),
    "Mooncake trace": (
        ("timestamp", "input_length", "output_length"),
        {"hash_ids": [3]},
        (0, 30_000),
        "milliseconds",
    ),
    "Qwen-Bailian trace": (
        ("timestamp", "input_length", "output_length"),
        {"chat_id": 1, "parent_chat_id": -1},
        (0.0, 30.0),
        "seconds",
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_layout_of_text_in_each_container(read, name):
    for record, layout, request, unused in TEXT_LAYOUTS:
        dataset = read(name, WRITERS[name]([record, record]))
        assert specs(dataset) == [request, request]
        assert list(dataset.unused_columns) == unused
        assert layout in (None, dataset.layout)


@pytest.mark.parametrize("name", WRITERS)
def test_each_trace_in_each_container(read, name):
    for layout, (columns, others, times, unit) in TRACES.items():
        records = [dict(zip(columns, (time, 40, 3), strict=True)) | others for time in times]
        dataset = read(name, WRITERS[name](records))
        assert traced(dataset) == [(0, 40, 3), (30, 40, 3)]
        assert (dataset.layout, dataset.file_info.time_unit) == (layout, unit)


@pytest.mark.parametrize(
    ("marks", "scale", "unit"), [({}, 1, "seconds"), ({"chat_id": 1}, 1000, "milliseconds")]
)
def test_a_unix_time_gives_its_own_unit(read, marks, scale, unit):
    line = {"input_length": 9, "output_length": 1} | marks
    dataset = read("a.jsonl", lines(*(line | {"timestamp": (1.7e9 + s) * scale} for s in (0, 30))))
    assert (dataset.entries[1].arrival_s, dataset.file_info.time_unit) == (30, unit)


@pytest.mark.parametrize("name", WRITERS)
def test_prompt_column_chooses_any_column(read, name):
    content = WRITERS[name]([{"prompt": "Not this", "Query": CODE, "seed": 2**40}])
    dataset = read(name, content, prompt_column="Query")
    assert specs(dataset) == [{"prompt": CODE, "output": {"seed": 2**40}}]
    assert dataset.unused_columns == ["prompt"]
    with pytest.raises(InputError, match=r"no column 'ask' among .*'Query'"):
        read(name, content, prompt_column="ask")


def test_a_chosen_column_may_hold_chats(read):
    dataset = read("a.jsonl", lines({"chosen": [USER, ANSWER]}), prompt_column="chosen")
    assert specs(dataset) == [{"messages": [USER]}]


def test_a_table_with_no_header_is_read_by_number(read):
    with pytest.raises(InputError, match=r"--prompt-column.* by its number if there is no header"):
        read("a.csv", "Why?\nHow, then?\n")
    lone = read("a.csv", "Why?\nHow, then?\n", prompt_column="1")
    assert specs(lone) == [{"prompt": "Why?"}, {"prompt": "How, then?"}]
    assert specs(read("a.csv", "1,A\n2,B\n", prompt_column="2")) == [{"prompt": p} for p in "AB"]
    with pytest.raises(InputError, match="line 2: There are 1 cells"):
        read("a.csv", "How, then?\nWhy?\n", prompt_column="1")


def test_a_value_that_spells_a_column_is_no_header(read):
    with pytest.raises(InputError, match="among 'query', 'type'"):
        read("a.csv", "query,type,lang\nWho?,,en\nWhy?,text,en\nHow?,code,en\n")


def test_a_data_sets_empty_rows_are_counted_and_a_missing_column_is_refused(read):
    dataset = read("a.jsonl", lines({"text": ""}, {"text": "A"}, {"text": None}))
    assert (specs(dataset), dataset.skipped) == ([{"prompt": "A"}], {"an empty prompt": 2})
    with pytest.raises(InputError, match="line 2: text is missing"):
        read("a.jsonl", lines({"text": "A"}, {"prompt": "B"}))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("column", "setting"),
    [
        ("max_token", "max_tokens"),
        ("temprature", "temperature"),
        ("stpo", "stop"),
        ("max_new_tokens", "max_tokens"),
        ("arrival_ms", "arrival_s"),
    ],
)
def test_a_misspelled_setting_is_refused(read, name, column, setting):
    with pytest.raises(InputError, match=f"'{column}' looks like {setting}"):
        read(name, WRITERS[name]([{"question": "Why?", column: 5}]))


def test_labels_that_resemble_a_setting_are_ignored(read):
    labels = ["prompt_id", "system_id", "topic", "step", "num_tokens", "post", "completion_tokens"]
    labels += ["tool", "tool_calls", "n_tokens", "schema", "reasoning", "logits", "token_ids"]
    record = {"prompt": "Why?"} | dict.fromkeys(labels, 1)
    assert read("a.jsonl", lines(record)).unused_columns == labels


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("functions", {"functions": [{"name": "f"}]}),
        ("do_sample", {"do_sample": False, "temperature": 1}),
        ("enable_thinking", {"enable_thinking": False}),
        ("add_generation_prompt", {"add_generation_prompt": False}),
        ("guided_regex", {"guided_regex": "a+"}),
        ("function_call", {"messages": [USER, ANSWER | {"function_call": {"name": "f"}}, USER]}),
    ],
)
def test_what_the_server_refuses_a_file_refuses_in_the_same_words(read, name, fields):
    body = {"messages": [USER]} | fields
    with pytest.raises(ApiError, match=f"cannot apply {name}") as refusal:
        bodies.read_chat(body)
    for file, record in (("a.jsonl", batch(**body)), ("a.jsonl", body), ("a.csv", body)):
        with pytest.raises(InputError) as error:
            read(file, WRITERS[file]([record]))
        assert str(error.value).endswith(str(refusal.value))


def test_a_batch_ignores_no_unknown_field(read):
    with pytest.raises(InputError, match="cannot apply max_token"):
        read("a.jsonl", lines(batch(messages=[USER], max_token=5)))


def test_what_the_server_applies_a_file_applies(read):
    body = {"messages": [USER], "max_completion_tokens": 7, "seed": -1, "top_k": -1, "n": 1}
    body |= {"logprobs": True, "top_logprobs": 2, "best_of": 1, "functions": []}
    served = bodies.read_chat(body).call.output
    assert served == {"max_tokens": 7, "seed": 2**63 - 1, "top_k": 0, "logprobs": 2}
    for file, record in (("a.jsonl", batch(**body)), ("a.jsonl", body), ("a.csv", body)):
        assert specs(read(file, WRITERS[file]([record])))[0]["output"] == served


def test_a_file_applies_an_agents_settings_as_the_server_does(read):
    call = {"id": "c", "type": "function", "function": {"name": "boil", "arguments": "{}"}}
    chat = [USER | {"name": "ann"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    schema = {"type": "object", "properties": {"b": {"type": "null"}, "a": {"const": 1}}}
    body = {
        "messages": [*chat, {"role": "tool", "tool_call_id": "c", "content": "hot"}],
        "tools": [{"type": "function", "function": {"name": "boil"}}],
        "tool_choice": {"type": "function", "function": {"name": "boil"}},
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
        "chat_template_kwargs": {"enable_thinking": False},
        "reasoning_effort": "low",
        "logit_bias": {"7": -2.5},
        "stop_token_ids": [4, 5],
        "min_tokens": 4,
        "prompt_logprobs": 0,
        "top_p": 0,
        "repetition_penalty": 1.25,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.5,
    }
    served = bodies.read_chat(dict(body)).call
    assert len(served.output) == len(body) - 1
    assert (served.output["json_schema"], served.output["logit_bias"]) == (schema, {7: -2.5})
    for file, record in (("a.jsonl", batch(**body)), ("a.jsonl", body), ("a.csv", body)):
        (entry,) = read(file, WRITERS[file]([record])).entries
        assert entry.spec == served.prompts[0].changed(output=served.output)


def test_a_last_answer_that_is_to_be_continued_is_no_reference(read):
    record = {"messages": [USER, ANSWER], "continue_final_message": True}
    for file in ("a.jsonl", "a.csv"):
        assert specs(read(file, WRITERS[file]([record])))[0]["messages"] == [USER, ANSWER]


def test_a_batchs_chat_keeps_its_last_answer_as_the_server_does(read):
    dataset = read("a.json", json.dumps([batch(messages=[USER, ANSWER])]))
    assert specs(dataset) == [{"messages": [USER, ANSWER]}]
