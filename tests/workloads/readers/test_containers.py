"""Detecting a file's format, and reading its text exactly."""

import bz2
import gc
import io
import json
import tarfile
import zipfile
from datetime import datetime

import pytest

from stepscope.errors import InputError
from stepscope.workloads.readers import binary, formats, json_yaml, text
from stepscope.workloads.readers.files import column_choices
from workload_files import WRITERS, lines, parquet, specs, traced, workbook

DOCUMENT = "# Task\n\nMend this, which\nfails:\n\n```python\nif x:\n    y()\n```"
CAPPED = {"prompt": "Why | not?", "output": {"max_tokens": 8}}


def prompts(dataset):
    return [entry.spec.prompt for entry in dataset.entries]


@pytest.mark.parametrize(
    ("content", "encoding", "name"),
    [
        ("What’s a café, Zoë?", "cp1252", "CP1252"),
        ("What’s a café, Zoë?", "utf-16", "UTF-16"),
        ("\u200b\u200d", "utf-16", "UTF-16"),
        ("√2 ≈ ?\nWhat is 5 × 3?", "utf-8", "UTF-8"),
        ("x² + y² = z²\n→ next", "utf-8-sig", "UTF-8"),
    ],
)
def test_text_is_decoded_and_its_encoding_named(read, content, encoding, name):
    dataset = read("a.txt", content.encode(encoding))
    assert (prompts(dataset), dataset.file_info.encoding) == (content.split("\n"), name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_encodings_sample_may_end_anywhere(read, monkeypatch, encoding):
    content = "Why? 天空是蓝色的 😀 é\n" * 4
    for size in range(20, 70, 2):
        monkeypatch.setattr(text, "SAMPLE_BYTES", size)
        assert prompts(read("a.txt", content.encode(encoding))) == content.splitlines()


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_another_encoding_past_the_sample_is_refused_by_line(read, monkeypatch, name):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 8)
    with pytest.raises(InputError, match="line 2: This is not UTF-8"):
        read(name, '["Green tea",\r\n"café"]'.encode("cp1252"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Prompt\tMax tokens\nWhy | not?\t8\n"),
        ("a.txt", "My list\nPrompt, Max tokens\nWhy | not?, 8\n"),
        ("a.md", "# Mine\n\n| prompt | max_tokens |\n|-|--:|\n| Why \\| not? | 8 |\n"),
        ("a.txt", "# Mine\n- question: Why | not?\n  max_tokens: 8\n"),
        ("a.yml", "prompts:\n- prompt: Why | not?\n  max_tokens: 8\n"),
        ("a.yaml", "---\nprompt: Why | not?\nmax_tokens: 8\n---\n"),
        ("a.json", '{\n "prompt": "Why | not?",\n "max_tokens": 8\n}\n'),
        ("shard", parquet([{"prompt": "Why | not?", "max_tokens": 8.0, "top_p": float("nan")}])),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_container_is_known_by_its_content(read, name, content):
    assert specs(read(name, content)) == [CAPPED]


@pytest.mark.parametrize("name", ["a.json", "a.txt", "a.yaml"])
def test_a_list_of_texts(read, name):
    assert prompts(read(name, '["Why?", " How?"]')) == ["Why?", " How?"]


def test_a_markdown_document_is_one_prompt(read):
    dataset = read("a.md", DOCUMENT.replace("\n", "\r\n") + "\r\n")
    assert prompts(dataset) == [DOCUMENT]
    assert "name it .txt" in next(dataset.omissions())
    tabled = "# Task\nExplain this.\n\n| Question | Score |\n|---|---|\n| Q1 | 5 |"
    assert prompts(read("a.md", tabled)) == [tabled]
    assert prompts(read("a.md", "Why?\nHow?\n")) == ["Why?", "How?"]


@pytest.mark.parametrize(
    "content",
    [
        "<s>[INST] Hi [/INST] Yes</s>\n<|user|>Hi<|end|>",
        "<b> is which tag?\nWhy?",
        f"{'-' * 200} Why?\n{'--- ' * 200}How?",
        "[1] Why?\n[2] How?",
        "Why?\tNow.\nHow?",
        "Answer this, question, now\nHow?",
        "Name a lake.\nSay this: | text | more\nName a hill | or | two",
        "Translate | hello\nTranslate | bye",
        "Name a river.\nList these fields: id, text, system\nName a hill",
    ],
)
def test_plain_text_may_look_a_little_like_something_else(read, content):
    assert prompts(read("a.txt", content)) == content.split("\n")


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as packed:
            packed.writestr("word/document.xml", "<w/>")
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as packed:
            packed.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "{\\rtf1\\ansi\nWhy?}", "RTF"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"),
        ("a.csv", "\n<!DOCTYPE html>\n<title>Sign in</title>", "HTML or XML"),
        ("a.txt", '<?xml version="1.0"?><p>Why?</p>'.encode("utf-16"), "HTML or XML"),
        ("a.txt", "<prompts>\n<p>Why?</p>\n</prompts>\n", "HTML or XML"),
        ("a.txt", "<p>Why is\nit so?</p>", "HTML or XML"),
        ("a.html", "Why?<br>\nHow?", "text/html"),
        ("a.toml", '[[request]]\nprompt = "Why?"', "TOML"),
        ("a.txt", "%PDF-1.7\n", "PDF"),
        ("a.docx", archive("zip"), "zip archive"),
        ("a.tar.gz", archive("tar"), "tar archive"),
        ("a.bz2", bz2.compress(b"Why?"), "not with gzip"),
        ("a.txt", DOCUMENT, "two ways. For one prompt, name it .md"),
        ("a.txt", "Mine:\n" + lines({"prompt": "A"}, {"prompt": "B"}), "JSON Lines, with other"),
        ("a.txt", "{'prompt': 'Why?'}\n", "not valid JSON"),
        ("a.txt", "query\tsize\nWhy?\t8\n", "among 'query', 'size'"),
        ("a.txt", "id,query\n1,Why is it?\n", "among 'id', 'query'"),
        ("a.md", "| prompt |\n|-|\n| Why? |\n\nEnjoy!", "line 5: This is not a row"),
        ("a.yaml", "&a {data: [*a]}", "No prompt is found"),
        ("a.xlsx", workbook(A=[["prompt"], ['="a"&"b"']]), "row 2: .* no saved result"),
        ("a.parquet", parquet([{"prompt": "Why?"}])[:-9], "Parquet file is damaged"),
        ("a.xlsx", workbook(A=[["prompt"], ["Why?"]])[:-40], "zip archive is damaged"),
        ("a.xlsx", workbook(A=[["prompt"], ["#N/A"]]), "row 2: prompt is the error #N/A"),
        ("a.xlsx", workbook(A=[["prompt"], [datetime(2024, 1, 2)]]), "format its cell as text"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_what_is_not_a_workload_is_named(read, name, content, message):
    with pytest.raises(InputError, match=f"^{name}: .*{message}"):
        read(name, content)


def test_quoted_text_is_exact_and_other_text_is_trimmed(read):
    content = 'prompt,stop\n"  a\r\n",\\n\n  b ," Q:"\n"---","\n"\n"c",["END"]\n'
    dataset = read("a.csv", content)
    assert [(spec["prompt"], *spec["output"]["stop"]) for spec in specs(dataset)] == [
        ("  a\r\n", "\\n"),
        ("b", " Q:"),
        ("---", "\n"),
        ("c", '["END"]'),
    ]
    assert "one stop string, with no escapes" in next(dataset.omissions())


@pytest.mark.parametrize("header", ["prompt\tseed", "prompt"])
def test_a_cell_may_open_with_a_quotation_where_commas_do_not_separate_cells(read, header):
    content = f'{header}\n"To be" is from where?\n"Say ""hi"" now"\n'
    assert prompts(read("a.tsv", content)) == ['"To be" is from where?', 'Say "hi" now']


def test_a_quoted_cell_of_a_tsv_may_hold_tabs_and_quotations(read):
    record = {"prompt": 'Fix:\t"b" c\nsecond line', "id": 2**64 - 1}
    for name in ("a.tsv", "a.json"):
        assert prompts(read(name, WRITERS[name]([record]))) == [record["prompt"]]


def test_a_workbooks_sheet_and_header_are_found(read):
    rows = [["Exported"], [], [None, "TIMESTAMP", "ContextTokens", "GeneratedTokens"]]
    rows += [[None, datetime(2024, 1, 2, 3, 4, second), 40, "3"] for second in (5, 7)]
    dataset = read("a.xlsx", workbook(Notes=[["Read me"]], Data=[*rows, [None, "Total", 80, 6]]))
    assert traced(dataset) == [(0, 40, 3), (2, 40, 3)]
    assert "'Data' is read, and not 'Notes'" in next(dataset.omissions())


def test_a_workbooks_carriage_return(read):
    assert prompts(read("a.xlsx", workbook(A=[["prompt"], ["a_x000D_\nb"]]))) == ["a\r\nb"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_array_is_left_quietly_at_the_limit(read, monkeypatch):
    monkeypatch.setattr(json_yaml, "CHUNK_CHARACTERS", 9)
    assert prompts(read("a.json", '["Why?", "How so?", broken', limit=1)) == ["Why?"]
    gc.collect()


def test_an_array_read_in_pieces_is_what_json_makes_of_it_whole(read, monkeypatch):
    texts = ['"\\/\b\u2028', "😀é", " x ", "]},"]
    for size in (1, 2, 7):
        monkeypatch.setattr(json_yaml, "CHUNK_CHARACTERS", size)
        for escaped in (True, False):
            assert prompts(read("a.json", json.dumps(texts, ensure_ascii=escaped))) == texts
    assert prompts(read("a.json", json.dumps(["\ud800 x"]))) == ["\ud800 x"]


@pytest.mark.parametrize(
    ("name", "module", "limit", "message"),
    [
        ("a.yaml", json_yaml, "MAX_YAML_CHARACTERS", "Use JSON Lines"),
        ("a.xlsx", binary, "MAX_WORKBOOK_BYTES", "unpacked. Save it as CSV"),
        ("a.parquet", formats, "MAX_REQUESTS", "over 99 rows"),
        ("a.jsonl.gz", formats, "MAX_FILE_BYTES", "Use a part of it"),
    ],
)
def test_each_containers_limit(read, monkeypatch, name, module, limit, message):
    monkeypatch.setattr(module, limit, 99)
    with pytest.raises(InputError, match=message):
        read(name, WRITERS[name]([{"prompt": "a"}] * 100))


@pytest.mark.parametrize(
    ("name", "content", "choices"),
    [
        ("a.csv", "Mine\nid,query\n1,Why?\n", ["id", "query", "1", "2"]),
        ("a.jsonl", lines({"id": 1, "query": "Why?"}), ["id", "query"]),
        ("a.txt", "Why?\n", []),
    ],
)
def test_the_columns_to_choose_from(tmp_path, name, content, choices):
    (tmp_path / name).write_text(content)
    assert column_choices(tmp_path / name) == choices
