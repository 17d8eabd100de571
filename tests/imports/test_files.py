"""What holds for every tool's files: encodings, repeats, secrets, refusals and limits."""

import gzip
import json
import os

import pytest

from recorded_runs import record_run
from stepscope.cli import main
from stepscope.imports import documents, results
from stepscope.store import open_store

VLLM, GUIDELLM = "vllm/failures.json", "guidellm/failures.json"
AIPERF = "aiperf/failures/profile_export_aiperf.json"
KEY = "sample-key-0123"


def indented(text):
    return json.dumps(json.loads(text), indent=2, sort_keys=True, ensure_ascii=False)


FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "indented with CRLF": lambda text: indented(text).replace("\n", "\r\n").encode(),
    "array": lambda text: f"\n[{text}]\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", [VLLM, GUIDELLM, AIPERF])
def test_however_it_is_saved_a_result_is_the_same_run(name, samples, opened, written, capsys):
    text = samples.text(name)
    [run] = opened(written(text.encode()))
    run_file = open_store().run_path(run.id).read_bytes()
    for form in FORMS.values():
        assert main(["open", str(written(form(text), name="misnamed.stepscope"))]) == 0
        said = capsys.readouterr()
        assert said.out.split() == [run.id] and "was here already" in said.err
    assert open_store().runs() == [run]
    assert open_store().run_path(run.id).read_bytes() == run_file


def test_results_with_nothing_between_them_are_read(samples, opened, written):
    text = samples.text("vllm/appended.json").replace("\n", "")
    assert [run.config["concurrency"] for run in opened(written(text.encode()))] == [1, 3]


def test_a_pipe_is_read(samples, opened):
    reading, writing = os.pipe()
    os.write(writing, samples.path(VLLM).read_bytes())
    os.close(writing)
    assert opened(f"/dev/fd/{reading}") == opened(samples.path(VLLM))
    os.close(reading)


def test_the_answers_of_random_tokens_stay_as_they_are(samples, opened, written):
    noise = "".join(chr(code) for code in range(0xA1, 0x3000, 3))
    texts = {"generated_texts": [noise] * 5 + ["half \ud83d"]}
    text = json.dumps(samples.json(VLLM) | texts, ensure_ascii=False)
    [run] = opened(written(text.encode(errors="backslashreplace")))
    ends = open_store().reader(run.id).request_ends()
    assert (ends[0].text, ends[5].text) == (noise, "half ?")


def test_a_saved_run_of_a_result_reopens_with_the_same_summary(samples, opened, written, tmp_path):
    alone = written(samples.json(AIPERF))
    for run in opened(*map(samples.path, (VLLM, GUIDELLM, AIPERF, "vllm/appended.json")), alone):
        saved = str(tmp_path / "saved.json")
        assert main(["save", run.id, "--output", saved]) == main(["delete", run.id, "--yes"]) == 0
        assert opened(saved) == [run]


def test_saved_runs_and_results_are_printed_in_the_order_given(samples, opened, tmp_path):
    assert main(["save", record_run(), "--output", str(tmp_path / "saved")]) == 0
    runs = opened(samples.path(GUIDELLM), tmp_path / "saved", samples.path(VLLM))
    assert [run.config["imported"] for run in runs] == ["GuideLLM", None, "vllm bench serve"]


def test_no_key_is_stored(samples, opened, written):
    url = f"https://me:{KEY}@example.com/v1?key={KEY}"
    guidellm, vllm = samples.json(GUIDELLM), samples.json(VLLM)
    [benchmark] = guidellm["benchmarks"]
    benchmark["config"]["backend"].update(target=url, api_key=KEY, headers={"X-Token": KEY})
    benchmark["requests"]["errored"][0]["info"]["error"] = f"Error 401 for url '{url}'"
    vllm["errors"][:2] = [
        f"Traceback (most recent call last):\n  File 'a'\nError(headers=<'X-Token': '{KEY}'>)\n",
        f"Incorrect API key provided: {KEY}",
    ]
    keyed = ("vllm/appended.json", "aiperf-0.6/detailed/profile_export_aiperf.json")
    assert all(KEY in samples.text(name) for name in keyed)
    runs = opened(written(guidellm, vllm), *map(samples.path, keyed))
    assert runs[0].environment["target"] == "https://example.com/v1"
    ends = open_store().reader(runs[0].id).request_ends().values()
    assert "Error 401 for url 'https://example.com/v1'" in [end.error for end in ends]
    stored = [path.read_bytes() for path in open_store().home.rglob("*") if path.is_file()]
    assert len(stored) > len(runs) and not any(KEY.encode() in content for content in stored)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It is empty"),
        (b"Metric,avg\nRequest Latency,3\n", "neither a saved run nor a result in JSON"),
        (b"<!doctype html>", "neither a saved run nor a result in JSON"),
        (bytes(range(256)), "`stepscope save`"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04", "cut short or not a saved run"),
        (gzip.compress(b"{}" * 99)[:-9], "gzip stream is damaged"),
        (b'{"completed": 1,\n "total', "cut short at line 2"),
        (b'{"a":' * 100_000, "nested too deep"),
        (b"[{}, 3]", "values that are not objects"),
        ({"prompt": "Hi"}, "not a result that is known"),
        ({"benchmarks": [{"name": "test_sort", "stats": {}}]}, "not a result that is known"),
        ({"benchmarks": [], "args": {}}, "GuideLLM finished no benchmark"),
        ({"benchmarks": [{"benchmarks": [], "args": []}]}, "GuideLLM 0.1"),
        ({"request_latency": {}, "input_config": {}}, "GenAI-Perf"),
        ({"completed": 1, "total_input_tokens": 9}, "embeddings or reranking"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_refused_by_name(content, cause, written, refusal):
    message = refusal(path := written(content))
    assert cause in message and f"Cannot open {path}." in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"duration": -1}, "duration: Input should be greater than or equal to 0"),
        ({"median_ttft_ms": "slow"}, "median_ttft_ms: Input should be a valid number"),
        ({"ttfts": [0.1, float("nan")]}, "ttfts.1: Input should be a finite number"),
        ({"output_lens": [10**30] * 6}, "output_lens.0: Input should be less than"),
        ({"itls": [[]]}, "lists differ in length"),
        ({"total_output_tokens_retokenized": 9}, "SGLang"),
    ],
)
def test_one_damaged_result_keeps_all_out(changes, cause, samples, written, refusal):
    sound = samples.json(VLLM)
    assert cause in refusal(samples.path(GUIDELLM), written(sound, sound | changes))


def test_a_folder_passes_over_other_files(samples, opened, written, refusal):
    folder = written({"name": "a package"}, name="package.json").parent
    written(b"{not read", name="inputs.json")
    assert "folder with no result" in refusal(folder)
    written(samples.json(VLLM), name="deeper/result.json")
    assert opened(folder) == opened(samples.path(VLLM))


def test_input_past_a_limit_is_refused(samples, written, refusal, monkeypatch):
    os.truncate(path := written(b"{"), documents.MAX_BYTES + 1)
    assert "over the limit of 512 MiB" in refusal(path)
    monkeypatch.setattr(documents, "MAX_BYTES", 2**20)
    assert "over the limit of 1 MiB" in refusal(written(gzip.compress(b" " * 2**21)))
    monkeypatch.setattr(results, "MAX_BENCHMARKS", 1)
    assert "limit of 1 benchmarks" in refusal(samples.path("vllm/appended.json"))
    monkeypatch.setattr(results, "MAX_FOLDER_ENTRIES", 3)
    assert "limit of 3 files" in refusal(samples.folder)
