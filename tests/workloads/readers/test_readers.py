import gzip
import json

import pytest

from stepscope.errors import InputError
from stepscope.workloads.readers import formats
from stepscope.workloads.readers.files import read_file
from workload_files import batch, lines, specs, traced

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2024-03-15 23:59:59.2500000,1200,7\n"
    "2024-03-16 00:00:01.0000000,30,9\n"
)
BURSTGPT = (
    "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "40,a,2,ChatGPT,1200,7,1207,API log\n"
    "41,b,0,GPT-4,55,0,55,API log\n"
    "41.75,a,3,GPT-4,30,9,39,Conversation log\n"
)
TRACED = [(0, 1200, 7), (1.75, 30, 9)]
PROMPTS = 'prompt,max_tokens,temperature\n"Why, ""żółw""?",1200,0.5\n"Two\nlines",,\n'


def said(*turns):
    return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}


def test_plain_text_is_a_prompt_a_line(read):
    dataset = read("a.txt", '\ufeffRewrite this, prompt, now\r\n\r\n{not json} "a\u2028b"\r\n')
    assert specs(dataset) == [
        {"prompt": "Rewrite this, prompt, now"},
        {"prompt": '{not json} "a\u2028b"'},
    ]
    assert dataset.entries[1].location == "line 3"


@pytest.mark.parametrize(
    "content",
    [
        PROMPTS,
        "\ufeff" + PROMPTS.replace("\n", "\r\n"),
        f"Here it is:\n```csv\n{PROMPTS}```\n",
        PROMPTS.replace("1200", "1200.000"),
        'Mine;;\n\nPROMPT;Max Tokens;Temperature\n"Why, ""żółw""?";1.200;0,5\n;;\n"Two\nlines"',
        'prompt\tmax_tokens\ttemperature\nWhy, "żółw"?\t1,200\t0.5\n"Two\nlines"\t\t\n',
    ],
)
def test_a_csv_of_prompts_reads_the_same_however_it_was_saved(read, content):
    assert specs(read("a.csv", content)) == [
        {"prompt": 'Why, "żółw"?', "output": {"max_tokens": 1200, "temperature": 0.5}},
        {"prompt": "Two\nlines"},
    ]


def test_a_lone_column_may_hold_unquoted_commas(read):
    assert specs(read("a.csv", "Prompt\nYes, or no; which?\n")) == [
        {"prompt": "Yes, or no; which?"}
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "```\nprompt\nWhy?\n```\n"),
        ("a.csv", "| prompt |\n|:---|\n| Why? |\n"),
        ("a.txt", "\nprompt\nWhy?\n"),
    ],
)
def test_what_surrounds_a_lone_column_is_no_prompt(read, name, content):
    assert specs(read(name, content)) == [{"prompt": "Why?"}]


@pytest.mark.parametrize(
    ("table", "totals"),
    [
        ("prompt,max_tokens\nA,5\nB,7\n", "Total,12\n"),
        ("id;prompt;top_p\n1;A;0,5\n2;B;1\n", "\nGrand Total:;;1,5\n;;\n"),
        (AZURE, 'TOTAL,"1,230",16'),
    ],
)
def test_a_last_row_of_totals_is_left_out_and_named(read, table, totals):
    dataset = read("a.csv", table + totals)
    assert dataset.entries == read("a.csv", table).entries
    assert "totals, on line" in next(dataset.omissions())


@pytest.mark.parametrize(
    "content", ["prompt\nA\nTotal", "id,prompt\n1,A\n2,Total", "prompt,seed\nTotal,1\nA,2"]
)
def test_total_can_still_be_a_prompt(read, content):
    assert {spec["prompt"] for spec in specs(read("a.csv", content))} == {"A", "Total"}


def test_a_row_past_the_limit_is_not_read(read):
    assert len(read("a.csv", 'prompt,seed\nA,1\nB,2\n"Broken"!,3\n', limit=2).entries) == 2


def test_columns_without_effect_are_listed(read):
    assert read("a.csv", "act,prompt\nPoet,Write\n").unused_columns == ["act"]


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("0000,", "0000+00:00,"),
        AZURE.replace(",30,", ",30.000,"),
        AZURE.replace("2024-03-16 00:00:01.0000000", "2024-03-16T02:00:01+02:00"),
        AZURE.replace("2024-03-15", "15/03/2024").replace("2024-03-16", "03/16/2024"),
        AZURE.replace("2024-03-15", "01.02.2024").replace("2024-03-16", "02.02.2024"),
        AZURE.replace("2024-03-15", "15 Mar 2024").replace("1200", '"1,200"'),
        "Exported trace\n\n" + AZURE.lower().replace(",", ";").replace(".", ","),
        AZURE.replace("7\n", "7\n" + AZURE.partition("\n")[0] + "\n"),
        BURSTGPT,
        BURSTGPT.replace(",", ";").replace("40;", "1.040;").replace("41.75", "1041,75"),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_csv_traces_keep_lengths_and_times(read, name, content):
    assert traced(read(name, content)) == TRACED


def test_failed_requests_are_counted_and_leave_limit_alone(read):
    dataset = read("a.csv", BURSTGPT + "never,read\n", limit=2)
    assert traced(dataset) == TRACED
    assert dataset.skipped == {"a length of 0, which marks a failed request": 1}


def test_a_trace_out_of_order_starts_with_its_earliest_request(read):
    header, first, second = AZURE.splitlines()
    assert traced(read("a.csv", f"{header}\n{second}\n{first}")) == TRACED[::-1]


def test_mooncake(read):
    dataset = read(
        "a.jsonl",
        lines(
            {"timestamp": 500, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]},
            {"timestamp": 2250, "input_length": 30, "output_length": 9, "hash_ids": [0]},
        ),
    )
    assert traced(dataset) == TRACED
    assert [entry.spec.prefix_ids for entry in dataset.entries] == [(0, 1, 2), (0,)]


@pytest.mark.parametrize("write", [lines, lambda *objects: json.dumps(objects, indent=1)])
def test_our_own_layout(read, write):
    content = write(
        {"id": 7, "prompt": "Hi", "arrival_s": 1.5, "stop": "END", "seed": None},
        {"messages": [{"role": "User", "content": "Hi"}], "max_tokens": 3},
        {"prompt_token_ids": [1, 2]},
    )
    assert specs(read("a.txt", content)) == [
        {"prompt": "Hi", "arrival_s": 1.5, "output": {"stop": ["END"]}},
        {"messages": [{"role": "user", "content": "Hi"}], "output": {"max_tokens": 3}},
        {"prompt_token_ids": [1, 2]},
    ]


def test_mt_bench(read):
    content = lines({"question_id": 1, "turns": ["A", "B"], "reference": [["x"]]})
    assert specs(read("a.jsonl", content)) == [{"prompt": "A", "later_turns": ["B"]}]


def test_sharegpt(read):
    records = [
        said(("human", "A"), ("gpt", "a"), ("human", "B"), ("gpt", "b")),
        said(("gpt", "Welcome"), ("user", "C"), ("chatgpt", "c")),
        said(("system", "S"), ("human", "D"), ("gpt", "d")),
        said(),
        said(("human", "E")),
        said(("narrator", "F"), ("human", "G"), ("gpt", "g")),
    ]
    dataset = read("a.json", json.dumps(records))
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "D"}]
    assert specs(dataset) == [
        {"prompt": "A", "later_turns": ["B"], "recorded_answer": "a"},
        {"prompt": "C", "recorded_answer": "c"},
        {"messages": chat, "recorded_answer": "d"},
    ]
    assert list(dataset.skipped.values()) == [1, 1, 1]


def test_openai_batch(read):
    parts = [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]
    dataset = read(
        "a.jsonl",
        lines(
            batch(
                messages=[{"role": "developer", "content": parts}],
                max_completion_tokens=5,
                logprobs=True,
                top_logprobs=2,
                n=1,
            ),
            batch("/v1/completions", prompt="Once", max_tokens=4, temperature=0.5, stop=None),
            batch("/v1/completions", prompt=[3, 4], logprobs=0),
            batch("/v1/embeddings", input="x"),
        ),
    )
    assert specs(dataset) == [
        {
            "messages": [{"role": "system", "content": "A\nB"}],
            "output": {"max_tokens": 5, "logprobs": 2},
        },
        {"prompt": "Once", "raw": True, "output": {"max_tokens": 4, "temperature": 0.5}},
        {"prompt_token_ids": [3, 4], "output": {"logprobs": 0}},
    ]
    assert dataset.skipped.total() == 1


GOOD = lines({"prompt": "Hi"})
IMAGE = [{"role": "user", "content": [{"type": "image_url"}]}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "empty"),
        ("a.txt", "Hello".encode("utf-16-le"), "UTF-8"),
        ("a.txt", "Почему небо голубое?".encode("cp1251"), "not read as text in UTF-8"),
        ("a.txt", f"```json\n{GOOD}```", "Markdown fence"),
        ("a.gz", gzip.compress(b"Hello" * 99, mtime=0)[:-9], "gzip stream is damaged"),
        ("a.csv", "query\nWhy?\n", "among 'query'. Choose the column with prompt_column"),
        ("a.csv", "prompt\n", "no requests"),
        ("a.csv", "prompt,Prompt\na,b\n", "row 1: Two columns"),
        ("a.csv", "prompt,max_token\na,5\n", "'max_token' looks like max_tokens"),
        ("a.csv", "id,prompt\n1,Yes, or no\n", "line 2: There are 3 cells"),
        ("a.csv", PROMPTS + '"open\nmore\n', "line 5: A quoted cell"),
        ("a.csv", PROMPTS + ",5,\n", "line 5: prompt is empty"),
        ("a.csv", "prompt;arrival_s\na;1,250\n", "line 2: .* could be 1250 or 1.2500"),
        ("a.csv", AZURE.replace(",30,", ",n/a,"), "line 3: ContextTokens is 'n/a'"),
        ("a.csv", AZURE.replace(",30,", ",-3,"), "line 3: ContextTokens is '-3'"),
        ("a.csv", AZURE.replace("2024-03-15", "01/02/2024"), "line 2: .* either way round"),
        ("a.csv", AZURE.replace("2024-03-15 23:", ""), "line 2: .* with seconds"),
        ("a.csv", AZURE.replace("2024-03-15 ", ""), "line 2: .* a date and a time"),
        ("a.csv", AZURE.replace("0000,", "0000+99:00,"), "line 2: .* a date and a time"),
        ("a.jsonl", lines({"prompt": "a", "stop": "\ud800"}), "line 1: .* half a character"),
        ("a.jsonl", '{"prompt": "Hi"\n' + GOOD, "line 1: This is not valid JSON"),
        ("a.jsonl", GOOD + "\n" + '{"a":' * 10**5, "line 3: .* too deep"),
        ("a.jsonl", GOOD + "7", "line 2: .* text or an object"),
        ("a.jsonl", GOOD + lines({"prompt": "a", "max_token": 1}), "line 2: .*'max_token'"),
        ("a.jsonl", GOOD + lines({"prompt": "a", "top_p": 2}), "line 2: top_p cannot be 2"),
        ("a.jsonl", GOOD + lines({"prompt_token_ids": []}), "line 2: prompt is empty"),
        ("a.jsonl", lines({"prompt": "a", "prompt_token_ids": [1]}), "Both prompt and"),
        ("a.jsonl", lines({"messages": [{"role": "me", "content": "a"}]}), "no role 'me'"),
        ("a.jsonl", lines({"prompt": "a", "arrival_s": 1.7e9}), "over a year"),
        ("a.jsonl", lines({"query": "a"}), "No prompt is found among 'query'"),
        ("a.jsonl", lines({"custom_id": "a", "response": {}}), "results of an OpenAI batch"),
        ("a.jsonl", lines(batch(messages=IMAGE)), "'image_url'"),
        ("a.jsonl", lines(batch(prompt="a", n=3)), "cannot apply n"),
        ("a.jsonl", lines({"input_length": 40, "output_length": 1, "hash_ids": [1, 2]}), "512"),
        ("a.json", f"[\n{GOOD},\n{GOOD}", "never closed"),
        ("a.json", f'[\n{GOOD},\n{{"prompt": }}]', "item 2: This is not valid JSON"),
        ("a.json", "[" * 10**5, "item 1: .* too deep"),
        ("a.json", f"[{'9' * 5000}]", "item 1: This is not valid JSON"),
        ("a.yaml", "- prompt: Hi\n- prompt: a: b\n", "line 2: This is not valid YAML"),
        ("a.yaml", "prompt: [a, b]", "several prompts"),
        ("a.yaml", "{prompt: a, options: {num_predict: 3}}", "options holds num_predict"),
        ("a.yaml", "{prompt: a, output: {max_tokens: 3}}", "output holds max_tokens"),
        ("a.yaml", "{question: a, image: a.png}", "cannot apply image"),
        ("a.yaml", "- prompt: no\n", "item 1: prompt is False. Give text: quote it"),
        ("a.yaml", "Why?\nHow?\n", "no list"),
        ("a.json", "[]", "no requests"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_or_ambiguous_file_is_named_by_line_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"^{name}: .*{message}"):
        read(name, content)


def test_a_missing_file_names_the_built_ins(tmp_path):
    with pytest.raises(InputError, match=r"no workload file .* mixed-lengths"):
        read_file(tmp_path / "mixed")


def test_size_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(formats.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="over 2 GiB"):
        read_file(tmp_path / "huge.txt")
    monkeypatch.setattr(formats, "MAX_REQUESTS", 2)
    for name, content in (("a.txt", "a\nb\nc\n"), ("a.json", json.dumps([{"prompt": "a"}] * 3))):
        with pytest.raises(InputError, match=r"over 2 .* Set limit"):
            read(name, content)
        assert len(read(name, content, limit=2).entries) == 2
