"""A run repeats from its own record, whatever has become of its files, the date or the cache."""

import json
import shutil
import sqlite3
from contextlib import closing
from itertools import product

import pytest

from api_servers import MODEL, OLD_ENDPOINT, api_server
from stepscope import RunConfig, run
from stepscope.analysis.report import run_report
from stepscope.experiments import control
from stepscope.experiments.plan import Plan
from stepscope.experiments.sides import find_sides
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.ui.run.conversation import follow_up
from stepscope.worker.in_process import run_here
from stepscope.worker.submit import submit
from tiny_models import CHAT_TEMPLATE
from tiny_vision import save_picture, save_vision_model
from warm_processes import command

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]
LINES = [
    {"prompt": "First", "max_tokens": 3, "later_turns": ["And then?"]},
    {"prompt": "Second", "raw": True, "temperature": 0.9, "seed": 5, "arrival_s": 0.02},
    {"messages": [{"role": "user", "content": "Third"}], "stop": "zz", "arrival_s": 0.04},
    {"prompt_length": 20, "output_length": 4, "arrival_s": 0.04},
    {"prompt_token_ids": [4, 5, 6], "prefill_only": True},
    {"prompt": "Too long. " * 20},
    {"prompt_length": 1200, "output_length": 4},
]


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text("".join(f"{json.dumps(line)}\n" for line in LINES))
    return path


@pytest.fixture
def first(tiny_model, workload):
    settings = {"max_tokens": 6, "max_length": 100, "turns": 2, "system": "Hm", "tag": "a"}
    return printed("run", "--model", tiny_model, "--workload", workload, *flags(**settings))


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def printed(*words):
    status, out, errors = command(*words, "--json")
    assert status == 0, errors
    return json.loads(out)


def work(document):
    keys = ("prompt", "prompt_token_ids", "token_ids", "finish_reason", "prompt_logprobs")
    return [
        {key: each[key] if key != "prompt_logprobs" else bool(each[key]) for key in keys}
        for each in document["requests"]
    ]


def arrivals(document):
    ends = open_store().reader(document["id"]).request_ends()
    return [ends[request].arrival_s for request in sorted(ends) if request != 1]


def drain_queue():
    store = open_store()
    with store.owners.hold() as owner:
        return {run_id: run_here(run_id, owner) for run_id in store.queue.waiting()}


def as_released(run_id):
    """Without the tables that run_file_3 lacked."""
    with closing(sqlite3.connect(open_store().run_path(run_id))) as file, file:
        file.execute("DELETE FROM input_requests")


@pytest.mark.parametrize("released", [False, True])
def test_a_saved_run_repeats_elsewhere_with_its_file_gone(
    first, workload, tmp_path, monkeypatch, released
):
    expected = arrivals(first)
    if released:
        as_released(first["id"])
    assert command("save", first["id"], "--output", tmp_path / "saved")[0] == 0
    workload.unlink()
    monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "elsewhere"))
    assert command("open", tmp_path / "saved")[0] == 0
    second = printed("again", first["id"])
    assert (work(second), second["config"]) == (work(first), first["config"])
    assert arrivals(second) == expected == [0, 0.02, 0.04, 0.04, 0, 0, 0]
    assert second["environment"]["repeat_of"] == first["id"]
    open_store().delete(first["id"])
    assert work(printed("again", second["id"], "--cache", "static")) == work(first)


@pytest.mark.parametrize(
    ("changes", "released"),
    [
        *product([{"max_tokens": 2}, {"max_length": 400}, {"limit": 2}], [False, True]),
        *product([{"max_tokens": 9}, {"system": "No"}, {"turns": 1}], [False]),
    ],
    ids=str,
)
def test_a_change_acts_on_the_record_as_it_would_on_the_file(first, workload, changes, released):
    config = RunConfig.parse(first["config"] | changes)
    expected = printed("show", run(config).id)
    if released:
        as_released(first["id"])
    workload.write_text("An edit\n")
    assert work(printed("again", first["id"], *flags(**changes))) == work(expected)


def test_a_file_is_read_again_only_if_it_is_named_or_more_of_it_is_asked_for(tiny_model, workload):
    settings = flags(model=tiny_model, workload=workload, limit=2, max_tokens=1)
    run_id = printed("run", *settings)["id"]
    workload.write_text('{"prompt": "Edited"}\n')

    def prompts(**changes):
        return [each["prompt"] for each in printed("again", run_id, *flags(**changes))["requests"]]

    assert prompts() == ["First", "Second"]
    assert prompts(workload=workload) == prompts(limit=3) == ["Edited"]


def test_a_repeat_keeps_its_prompt_column_until_another_is_chosen(tiny_model, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("en,fr\nTea,Thé\n", "utf-8")
    settings = flags(model=tiny_model, workload=path, prompt_column="en", max_tokens=1)
    run_id = printed("run", *settings)["id"]
    assert printed("again", run_id)["requests"][0]["prompt"] == "Tea"
    assert printed("again", run_id, "--prompt-column=fr")["requests"][0]["prompt"] == "Thé"


def test_a_released_record_gives_way_to_the_file_for_what_it_never_held(tiny_model, workload):
    run_id = printed(
        "run", *flags(model=tiny_model, workload=workload, limit=2, rate=999, max_tokens=4)
    )["id"]
    as_released(run_id)
    workload.unlink()
    assert len(printed("again", run_id, "--rate=500")["requests"]) == 2
    for change in ("--turns=2", "--rate=default", "--raw", "--clip", "--max-tokens=5", "--limit=3"):
        status, _, errors = command("again", run_id, change)
        assert status == 2 and workload.name in errors


def test_more_repeats_and_the_rest_of_an_experiment_send_the_same_requests(first, workload):
    store = open_store()
    base = {name: first["config"][name] for name in ("model", "workload", "turns", "system")}
    base |= {"max_tokens": 6, "max_length": 100}
    plan = Plan(base=base, vary={"cache": ("static", "dynamic")}, repeats=1, warmup=False)
    control.start(store, plan)
    with store.owners.hold() as owner:
        run_here(begun := store.queue.waiting()[0], owner)
    control.repeat_sides(store, find_sides(store, [first["id"], begun]), 1)
    workload.write_text("An edit\n")
    finished = drain_queue()
    assert len(finished) == 5
    assert all(work(printed("show", run_id)) == work(first) for run_id in finished)


def test_a_repeat_whose_original_was_deleted_meanwhile_says_so(first):
    store = open_store()
    run_id = submit(repeatable_config(store, store.run(first["id"])))
    store.delete(first["id"])
    assert f"{first['id']}, which was deleted" in str(drain_queue()[run_id].error)


@pytest.fixture
def dated_model(tiny_model, tmp_path):
    """Its template writes the time, so no two of its prompts are alike."""
    folder = shutil.copytree(tiny_model, tmp_path / "dated")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%S%f') }}" + CHAT_TEMPLATE)
    return folder


@pytest.mark.parametrize(
    "clipping",
    [[], ["--clip", "--max-length=40"], ["--clip", "--max-length=64", "--max-tokens=99"]],
)
def test_a_repeat_has_the_recorded_date_until_the_tokenizer_changes(dated_model, clipping):
    first = printed("run", "What day is it?", "--model", dated_model, "--max-tokens=2", *clipping)
    second = printed("again", first["id"])
    assert work(first) == work(second) == work(printed("again", second["id"]))
    assert first["requests"][0]["clipped"] == bool(clipping)
    (dated_model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert len(printed("again", first["id"])["requests"][0]["prompt_token_ids"]) == 15


def test_a_server_s_replay_has_its_dates_and_seeds_and_goes_with_its_runs(
    dated_model, tmp_path, monkeypatch
):
    secret = "the-heron-flies-at-noon"
    with api_server(tmp_path, dated_model) as api:
        for prompt in ("Hi", secret):
            api.recorded_end(api.chat(prompt, max_tokens=4, temperature=1, seed=0))
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
        api.recorded_end(
            api.client.chat.completions.create(model=MODEL, messages=chat, max_tokens=2)
        )
    monkeypatch.setenv("STEPSCOPE_HOME", str(api.store.home))
    replay = printed("again", api.run_id)
    tokens = [(each["prompt_token_ids"], each["token_ids"]) for each in replay["requests"]]
    served = run_report(api.store, api.run_id).requests
    assert tokens == [(each.prompt_token_ids, each.token_ids) for each in served]
    assert command("delete", replay["id"], "--yes")[0] == 0
    assert command("again", api.run_id, "--command")[0] == 0
    assert command("delete", api.run_id, "--yes")[0] == 0
    files = filter(lambda path: path.is_file(), api.store.home.rglob("*"))
    assert not [file for file in files if secret.encode() in file.read_bytes()]


def test_a_repeat_shows_the_model_the_recorded_image(tmp_path):
    model = save_vision_model(tmp_path / "model", "llava")
    picture = save_picture(tmp_path / "picture.png", 40, 30)
    first = printed("run", "What?", *flags(model=model, image=picture, max_tokens=8))
    save_picture(picture, 40, 30, seed=1)
    assert work(printed("again", first["id"], "--image", picture)) != work(first)
    assert work(printed("again", first["id"])) == work(first)
    picture.unlink()
    assert work(printed("again", first["id"])) == work(first)


@pytest.mark.parametrize("with_image", [False, True])
def test_a_repeat_of_a_follow_up_finds_in_the_cache_what_the_follow_up_did(
    tiny_model, tmp_path, with_image
):
    store, settings = open_store(), {"model": tiny_model}
    if with_image:
        settings["model"] = save_vision_model(tmp_path / "model", "qwen2_5_vl")
        settings["image"] = save_picture(tmp_path / "picture.png", 112, 112)
    config = RunConfig(**settings, prompts="Tell me. " * 4, prefix_cache=True, max_tokens=4)
    opening = run(config)
    (request,) = store.reader(opening.id).requests()
    original = run(follow_up(config, request, "Gladly.", "Go on, and at some length. " * 2))

    def prefill(report):
        return report.summary.prefix_hit_tokens, store.reader(report.id).step(0).prefill_tokens

    assert min(prefill(original)) >= 32
    for before in (None, config.changed(prompts="Something else entirely")):
        if before:
            run(before)
        repeat = run(repeatable_config(store, store.run(original.id)).changed(profile=(0, 1)))
        assert prefill(repeat) == prefill(original)
        assert repeat.requests[0].token_ids == original.requests[0].token_ids
    shorter = repeatable_config(store, store.run(original.id)).changed(
        requests=(), prompts="Hi", max_length=len(opening.requests[0].prompt_token_ids) - 20
    )
    assert run(shorter).status == "finished"
