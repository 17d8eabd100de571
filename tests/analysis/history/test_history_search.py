"""Searching the prompts and answers that only a run's own file holds."""

import shutil

import pytest

from keep_data_folder import KEPT
from recorded_runs import record, step_row
from stepscope.analysis.history import search as history_search
from stepscope.analysis.history.filters import find_runs
from stepscope.cli import main
from stepscope.store import open_store
from stepscope_storage.run_file.rows import RequestEnd, RequestRow, StepRecord, TokenRow
from waiting import eventually


def found(search):
    return [run.id for run in find_runs(open_store().runs(), search=search)]


def exchange(sink, request=0, answer="Herons wade."):
    chat = [{"role": "system", "content": "Mów o\nżółwiach"}, {"role": "user", "content": "Why?"}]
    sink.add_request(RequestRow(request, chat, "Why?", [1], {}))
    sink.end_request(RequestEnd(request, "eos", None, answer, 1, 0.0, 0.1, 0.1, None))


@pytest.fixture
def reads(monkeypatch):
    paths, read_texts = [], history_search.read_texts

    def counted(path, ended):
        paths.append(path)
        return read_texts(path, ended=ended)

    monkeypatch.setattr(history_search, "read_texts", counted)
    return paths


def test_words_may_come_from_the_labels_the_prompts_and_the_answers(capsys):
    def unfinished(sink):
        sink.add_request(RequestRow(0, None, "Once upon", [1], {}))
        tokens = [
            TokenRow(0, n, 0, 1, 0.0, 0.0, text, None) for n, text in enumerate(["wal", "rus"])
        ]
        sink.add_step(StepRecord(step_row(), [], [], tokens))

    chat = record(exchange, workload="birds.csv", name="First")
    raw = record(unfinished, workload="tales.txt", status="failed")
    assert found("first ŻÓŁW heron") == [chat]
    assert found("upon walrus") == [raw]
    assert found("heron walrus") == found("content") == found("nżółw") == []
    assert main(["runs", "--search", "wade"]) == 0
    assert chat in (out := capsys.readouterr().out) and raw not in out


def test_a_released_run_and_an_opened_copy_of_it_are_searched(
    stepscope_home, tmp_path, monkeypatch
):
    shutil.unpack_archive(KEPT / "catalog_2-run_file_3.zip", stepscope_home)
    run = open_store().runs(status="finished")[-1]
    answer = max(open_store().reader(run.id).text(0).split(), key=len)
    assert answer not in str(run.config) and run.id in found(answer)
    assert main(["save", run.id, "--output", str(tmp_path / "saved")]) == 0
    monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "elsewhere"))
    assert main(["open", str(tmp_path / "saved")]) == 0
    assert found(answer) == [run.id]


def test_a_file_is_read_once_and_its_folder_is_not_touched(reads, stepscope_home):
    run_id = record(exchange)
    before = (stepscope_home / "runs").stat().st_mtime_ns
    assert [found(word) for word in ("heron", "heron", "wade", "owl")] == [*[[run_id]] * 3, []]
    assert len(reads) == 1 and (stepscope_home / "runs").stat().st_mtime_ns == before


def test_with_no_memory_to_spare_a_repeated_search_still_reads_nothing(reads, monkeypatch):
    monkeypatch.setattr(history_search, "MAX_REMEMBERED_CHARACTERS", 0)
    run_id = record(exchange)
    assert [found(word) for word in ("heron", "heron", "wade")] == [[run_id]] * 3
    assert len(reads) == 2


def test_a_live_run_is_searched_as_it_grows():
    def write(sink):
        exchange(sink)
        eventually(lambda: found("heron"))
        exchange(sink, 1, "Owls hoot.")
        eventually(lambda: found("hoot"))
        exchange(sink, 2, "Wolves howl.")

    run_id = record(write)
    assert found("howl") == [run_id]


def test_a_deleted_run_is_forgotten_and_a_lost_file_stops_no_search(stepscope_home):
    store = open_store()
    deleted, lost, damaged, kept = (record(exchange) for _ in range(4))
    store.run_path(lost).unlink()
    store.run_path(damaged).write_bytes(b"junk" * 999)
    assert found("heron") == [kept, deleted]
    store.delete(deleted)
    assert found("heron") == [kept]
    assert list(history_search._recorded_words(stepscope_home)._readings) == [kept]
