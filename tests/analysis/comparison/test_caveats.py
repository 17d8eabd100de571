"""The record knows under what conditions a run was measured, and a comparison says so."""

import json
import socket
from dataclasses import replace

import pytest
import tokenizers
import torch

import stepscope
from recorded_runs import ENVIRONMENT, SETUP, record, record_run
from stepscope.store import open_store
from stepscope_storage.catalog.records import NewRun
from waiting import eventually
from warm_processes import command, start_stepscope

pytestmark = pytest.mark.slow

SHARED = "shared its device with another run"


def warnings(*sides):
    return json.loads(command("compare", *sides, "--json")[1])["warnings"]


def shared_with(run_id):
    run = json.loads(command("show", run_id, "--json")[1])
    return run["environment"].get("shared_device_with", [])


def on(device, *ranks):
    return {"setup": replace(SETUP, device=device, rank_devices=list(ranks))}


def during(inner, **outer):
    """The ids of a run, and of what `inner` did in its measured time."""
    ids = []
    return record(lambda sink: ids.append(inner()), **outer), *ids


def test_two_processes_at_once_and_one_thread_against_two(tiny_model, tmp_path):
    def run(threads):
        torch.set_num_threads(threads)
        config = stepscope.RunConfig(model=tiny_model, device="cpu", prompts="Hi", max_tokens=2)
        return stepscope.run(config)

    store, threads = open_store(), torch.get_num_threads()
    words = ["run", "Hi", "--model", tiny_model, "--device", "cpu", "--cache", "none"]
    other = start_stepscope(tmp_path / "log", *words, "--ignore-eos", "--max-tokens", 8000)
    try:
        (endless,) = eventually(lambda: [run.id for run in store.runs() if run.setup])
        beside = run(1)
        store.queue.cancel(endless)
        other.join()
        alone = run(2)
    finally:
        other.kill()
        torch.set_num_threads(threads)
    assert [*map(shared_with, (endless, beside.id, alone.id))] == [[beside.id], [endless], []]
    assert alone.environment["tokenizers"] == tokenizers.__version__
    assert warnings(beside.id, alone.id) == [
        "The runs used different numbers of torch threads: 1 and 2.",
        f"{beside.id} {SHARED}, server or training, which may have slowed it.",
    ]


def test_the_note_outlives_the_other_run_and_travels(tmp_path, monkeypatch):
    run_id, other = during(record_run)
    open_store().delete(other)
    assert command("save", run_id, "--output", tmp_path / "saved")[0] == 0
    monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "elsewhere"))
    assert command("open", tmp_path / "saved")[0] == 0
    assert shared_with(run_id) == [other] and other in command("show", run_id)[1]
    assert SHARED in command("compare", run_id, alone := record_run())[1]
    assert command("report", run_id, alone, "--output", tmp_path / "report")[0] == 0
    assert SHARED in (tmp_path / "report").read_text()


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (on("cpu"), on("cuda:0"), False),
        (on("cuda:0"), on("cuda:1"), False),
        (on("cuda:0", "cuda:0", "cuda:1"), on("cuda:1"), True),
        (on("cuda:0", f"cuda:0 on {socket.gethostname()}", "cuda:1 on far"), on("cuda:0"), True),
        (on("cuda:0", f"cuda:0 on {socket.gethostname()}", "cuda:1 on far"), on("cuda:1"), False),
    ],
)
def test_only_a_common_device_counts(first, second, shared):
    one, other = during(lambda: record(lambda sink: None, **second), **first)
    assert [shared_with(one), shared_with(other)] == [[other] * shared, [one] * shared]


@pytest.mark.parametrize(("visible", "shared"), [("2", False), ("3,0", True)])
def test_a_gpu_is_known_through_cuda_visible_devices(monkeypatch, visible, shared):
    def second():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return record(lambda sink: None, **on("cuda:0"))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    one, other = during(second, **on("cuda:1"))
    assert shared_with(one) == [other] * shared


def test_a_training_or_a_sharded_run_that_is_loading_counts_but_not_a_waiting_run():
    store = open_store()

    def others():
        training = store.trainings.submit(NewRun({}), {})
        loading, _ = store.queue.submit([NewRun({}), NewRun({}, "cuda:1")])
        with store.owners.hold() as owner:
            for _ in range(3):
                store.queue.claim(owner)
            store.queue.resolve(training, {}, "cuda:1")
            store.queue.resolve(loading, {"tp": 2}, "cuda:0")
        return [training, loading]

    run_id, expected = during(others, **on("cuda:1"))
    assert shared_with(run_id) == expected


def test_a_run_whose_process_died_does_not_count():
    store = open_store()
    (dead,) = store.queue.submit([NewRun({})])
    with store.owners.hold() as owner:
        store.queue.claim(owner)
        store.queue.begin(dead, SETUP, ENVIRONMENT)
    assert shared_with(record_run()) == []


@pytest.mark.parametrize(
    "name", ["torch", "triton", "transformers", "tokenizers", "CUDA", "Stepscope", "Python"]
)
def test_versions_that_differ(name):
    sides = [record_run(environment={name.lower(): version}) for version in ("1.0", "2.0")]
    assert warnings(*sides) == [f"The runs used different versions of {name}: 1.0 and 2.0."]


def test_a_difference_within_a_side_is_named_and_an_unrecorded_version_is_none():
    for tag, threads in (("a", 1), ("b", 1), ("b", 2)):
        record_run(tag=tag, environment={"torch_threads": threads})
    record_run(tag="a", environment={"tokenizers": "0.22"})
    assert warnings("tag:a", "tag:b") == [
        "The runs used different numbers of torch threads: 1 and 2, even within b."
    ]


def test_two_commits_of_one_model():
    def at(model, commit):
        return record(lambda sink: None, model=model, setup=replace(SETUP, revision=commit * 40))

    first = at("org/one", "a")
    assert warnings(first, at("org/two", "b")) == []
    assert warnings(first, at("org/one", "b")) == [
        f"The runs used different commits of org/one: {'a' * 12} and {'b' * 12}."
    ]
