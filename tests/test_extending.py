"""Users' plugins, from the examples of docs/extending.md as they are written."""

import json
import re
import sys
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from engine_runs import CIRCUMSTANCES, assert_circumstance_arose, random_prompts, run_engine
from stepscope import InputError, RunConfig, run
from stepscope.config import plugins
from stepscope.config.requests.openai_bodies import read_completion
from stepscope.config.stored import config_of, stored_config
from stepscope.engine.devices import open_device
from stepscope.parallel.follower import Follower
from stepscope.store import open_store
from stepscope.worker.in_process import run_here
from stepscope.worker.submit import submit
from stepscope.workloads.sources.loading import load_dataset
from stepscope_storage.catalog.records import NewRun
from warm_processes import command

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[1] / "docs" / "extending.md").read_text("utf-8")
MODULES = ("aging", "repeat", "local")
*EXAMPLES, FROM_PYTHON = re.findall(r"```python\n(.*?)```", MANUAL, re.S)


def restart(monkeypatch):
    """As a new process is: nothing is allowed, and no plugin is imported."""
    monkeypatch.setattr(plugins, "_allowed", {})
    for name in (*MODULES, "mine"):
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, code in zip(MODULES, EXAMPLES, strict=True):
        (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    restart(monkeypatch)
    yield tmp_path
    restart(monkeypatch)


@pytest.fixture
def tiny(tiny_model):
    workload = "synthetic:requests=5,input=8-60,output=4-12"
    return "--model", tiny_model, "--device=cpu", "--max-batch=2", "--workload", workload


def document(*words):
    status, out, errors = command(*words, "--json")
    assert status == 0, errors
    return json.loads(out)


def answers(report):
    return [request["token_ids"] for request in report["requests"]]


def admissions(run_id):
    events = open_store().reader(run_id).request_events()
    return [event.request for event in events if event.kind == "admitted"]


def test_the_policy_reorders_changes_no_answer_and_has_its_source_hashed(tiny, folder):
    assert len(EXAMPLES[0].splitlines()) == 20
    fifo, aged = document("run", *tiny), document("run", *tiny, "--policy", "aging:Aging")
    assert answers(aged) == answers(fifo)
    assert admissions(aged["id"]) != admissions(fifo["id"])
    source = (folder / "aging.py").read_bytes()
    assert aged["environment"]["policy_sha256"] == sha256(source).hexdigest()
    assert "policy_sha256" not in fifo["environment"]


def test_an_edit_runs_without_a_restart_and_the_comparison_says_so(tiny, folder):
    first, same = (document("run", *tiny, "--policy", "aging:Aging")["id"] for _ in range(2))
    longest_first = EXAMPLES[0].replace("return request.", "return-request.")  # at the same size
    (folder / "aging.py").write_text(longest_first)
    edited = document("run", *tiny, "--policy", "aging:Aging")["id"]
    assert admissions(edited) != admissions(first) == admissions(same)
    warning = "different source code for aging:Aging"
    assert warning in str(document("compare", first, edited))
    assert warning not in str(document("compare", first, same))


def test_a_sweep_varies_plugins_and_resumes_only_with_them_named(tiny, monkeypatch):
    document("sweep", *tiny, "--vary", "policy=fifo,aging:Aging", "--repeats=1", "--no-warmup")
    aged, fifo = open_store().runs(status="finished")
    assert (fifo.config["policy"], aged.config["policy"]) == ("fifo", "aging:Aging")

    open_store().delete(aged.id)
    restart(monkeypatch)
    status, _, errors = command("sweep", "--resume", fifo.experiment_id)
    assert status == 2 and "not imported" in errors and "aging" not in sys.modules
    monkeypatch.setenv(plugins.VARIABLE, "policy=aging:Aging")
    assert command("sweep", "--resume", fifo.experiment_id)[0] == 0


def test_the_drafter_drafts_and_changes_no_answer(tiny):
    drafted = document("run", *tiny, "--speculate", "repeat:Repeat", "--draft-tokens=2")
    assert answers(drafted) == answers(document("run", *tiny))
    assert open_store().reader(drafted["id"]).steps()["drafted_tokens"].max() == 4
    assert "speculate_sha256" in drafted["environment"]


@pytest.mark.parametrize("offset", [10**6, -(10**6)])
def test_a_draft_outside_the_vocabulary_is_only_a_bad_guess(tiny, folder, offset):
    (folder / "mine.py").write_text(EXAMPLES[1].replace("None]", f"None] + {offset}"))
    drafted = document("run", *tiny, "--speculate", "mine:Repeat")
    assert answers(drafted) == answers(document("run", *tiny))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_attention_function_changes_only_what_is_past_its_window(tiny_model, ranks):
    requests = [{"prompt_token_ids": prompt} for prompt in random_prompts(20, 90)]
    config = RunConfig(model=tiny_model, device="cpu", requests=requests, prefill_only=True)
    full = run(config, logits=True).logits
    local = config.changed(attention="local:attend")
    report = run(local.changed(tp=ranks), logits=True)
    assert report.setup.attention == "local:attend" and "attention_sha256" in report.environment
    assert (report.logits[0] - full[0]).abs().max() < 1e-4
    assert (report.logits[1] - full[1]).abs().max() > 1e-2
    assert (report.logits[1] - run(local, logits=True).logits[1]).abs().max() < 1e-4


CAPTURABLE = """
from stepscope_kernels.operations import triton_operations


def attend(queries, cache, layout, options):
    return triton_operations().attention(queries, cache, layout, options)


attend.capturable = True
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("plugin", "source", "keeps_graphs"),
    [
        ({"policy": "aging:Aging"}, "", True),
        ({"speculate": "mine:Repeat"}, EXAMPLES[1].replace("None]", "None] + 10**6"), True),
        ({"attention": "local:attend"}, "", False),
        ({"attention": "mine:attend"}, CAPTURABLE, True),
    ],
    ids=["policy", "drafts outside the vocabulary", "attention", "capturable attention"],
)
def test_a_plugin_keeps_the_answers_and_if_it_can_a_gpus_graphs(
    tiny_model, folder, device, plugin, source, keeps_graphs
):
    if device == "cpu" and source == CAPTURABLE:
        pytest.skip("it launches Triton's kernels")
    (folder / "mine.py").write_text(source)
    plugins.allow(plugin)
    prompts = random_prompts(20, 3, 11, 7)  # with their answers, within the example's window
    settings = {"dtype": "float32", "max_tokens": 10, "ignore_eos": True, "max_batch": 2}
    facts = run_engine(tiny_model, prompts, device=device, **settings, **plugin)
    assert facts.outputs == run_engine(tiny_model, prompts, **settings).outputs
    assert facts.setup.graphs == facts.setup.overlap == (keeps_graphs and device == "cuda")


def test_the_python_example_passes_the_class(tiny_model, folder, capsys):
    sys.path.append(str(folder))
    small = f"model={str(tiny_model)!r}, device='cpu', limit=2, max_tokens=2, max_batch"
    exec(FROM_PYTHON.replace("max_batch", small), defined := {})
    assert defined["config"].policy == "aging:Aging"
    assert capsys.readouterr().out.strip() == sha256(EXAMPLES[0].encode()).hexdigest()


def test_a_notebooks_class_has_no_file_and_is_hashed_by_its_code(tiny_model):
    sys.modules["mine"] = notebook = ModuleType("mine")

    def digest(cell):
        exec(cell, vars(notebook))
        config = RunConfig(model=tiny_model, device="cpu", prompts="Hi", max_tokens=1)
        return run(config.changed(policy=notebook.Aging)).environment["policy_sha256"]

    cells = (
        EXAMPLES[0],
        EXAMPLES[0],
        EXAMPLES[0].replace("2.0", "3.0"),
        EXAMPLES[0].replace("+", "-"),
    )
    first, again, *edited = map(digest, cells)
    assert first == again and len({first, *edited}) == 3


@pytest.mark.parametrize(
    "plugin",
    [("policy", "aging:Aging"), ("speculate", "repeat:Repeat"), ("attention", "local:attend")],
)
def test_a_saved_run_is_read_but_repeated_only_with_its_plugin_named(
    tiny, plugin, folder, monkeypatch
):
    (setting, reference), flag = plugin, "--{}={}".format(*plugin)
    original = document("run", *tiny, flag)
    run_id = original["id"]
    assert command("save", run_id, "--output", "saved.stepscope")[0] == 0
    monkeypatch.setenv("STEPSCOPE_HOME", str(folder / "elsewhere"))
    restart(monkeypatch)

    for words in (["open", "saved.stepscope"], ["show", run_id], ["again", run_id, "--command"]):
        assert command(*words)[0] == 0
    status, _, errors = command("again", run_id, "--max-batch=3")
    assert status == 2 and f"--{setting} {reference}" in errors
    stored = config_of(open_store().run(run_id))
    for repeat in (run, submit):
        with pytest.raises(InputError, match="not imported"):
            repeat(stored.changed(**{setting: reference}))
    assert sys.modules.keys().isdisjoint(MODULES) and len(open_store().runs()) == 1

    assert answers(document("again", run_id, flag)) == answers(original)


def test_a_run_that_another_process_queued_fails_without_an_import(tiny_model):
    config = RunConfig.parse({"model": tiny_model, "prompts": "Hi", "policy": "aging:Aging"})
    store = open_store()
    with store.owners.hold() as owner:
        (run_id,) = store.queue.submit([NewRun(stored_config(config), "cpu", None, [])], owner)
        run_here(run_id, owner)
    assert "not imported" in store.run(run_id).error and "aging" not in sys.modules


def test_a_rank_across_a_network_needs_the_same_source_named_to_it(monkeypatch):
    def error_of(leaders_source):
        settings = {"prompts": ["unused"], "attention": "local:attend"}
        world = mock.Mock(device=open_device("cpu"))
        world.receive_json.return_value = (
            settings,
            None,
            sha256(leaders_source.encode()).hexdigest(),
        )
        follower = Follower(world)
        follower._load(keep_weights=True)
        follower._status()
        return world.send_json.call_args.args[0].error

    assert "not imported" in error_of(EXAMPLES[2]) and "local" not in sys.modules
    monkeypatch.setenv(plugins.VARIABLE, "attention=local:attend")
    assert error_of(EXAMPLES[2]) is None
    assert "not rank 0's" in error_of("another")


POLICY = "from stepscope.scheduler.policies import Policy\nclass It(Policy):\n"


@pytest.mark.parametrize(
    ("flag", "source", "status", "reason"),
    [
        ("--policy=mine.py", "", 2, "Use fifo, shortest-first, priority, or your own"),
        ("--policy=absent:It", "", 2, "there is no module absent"),
        ("--policy=mine:It", "", 2, "there is no It in"),
        ("--policy=mine:It", "def It(:", 2, "SyntaxError"),
        ("--policy=mine:It", "\nimport absent", 2, "'absent' (mine.py, line 2)"),
        ("--policy=mine:It", "class It: pass", 2, "must be a subclass"),
        ("--policy=mine:It", POLICY + " admit = lambda *_: None", 1, "stalled in step 0"),
        ("--policy=mine:It", POLICY + " key = lambda *_: 1 / 0", 1, "by zero (mine.py, line 3)"),
        ("--speculate=mine:It", "class It: pass", 2, "must be a subclass"),
        ("--speculate=mine:Repeat", EXAMPLES[1].replace("max_n", "n"), 2, "must set max_nodes"),
        ("--attention=mine:It", "It = 3", 2, "neither a class nor a function"),
        ("--attention=mine:It", "It = lambda q, *_: q", 1, "must return [tokens, heads * value"),
        ("--attention=mine:It", "It = lambda *_: 1 / 0", 1, "by zero (mine.py, line 1)"),
    ],
)
def test_a_faulty_plugin_is_explained(tiny, folder, flag, source, status, reason):
    (folder / "mine.py").write_text(source)
    ended, _, errors = command("run", *tiny, flag)
    assert ended == status and reason in errors and "Traceback" not in errors
    assert all(each.status == "failed" and reason in each.error for each in open_store().runs())


@pytest.mark.parametrize("flag", ["--policy=priority", "--policy=absent:It"])
def test_the_page_does_not_start_with_a_plugin_that_it_cannot_offer(flag):
    status, _, errors = command(flag)
    assert status == 2 and flag.partition("=")[2] in errors


@pytest.mark.parametrize("name", ["evicted", "paused"])
@pytest.mark.parametrize("speculate", [None, "repeat:Repeat"])
def test_a_policy_keeps_the_answers_under_pressure_with_overlapped_drafts(
    tiny_model, name, speculate
):
    plugins.allow({"policy": "aging:Aging", "speculate": speculate})
    prompts, settings = random_prompts(21, 9, 30, 14, 5), {"max_tokens": 24, "ignore_eos": True}
    tried = {"policy": "aging:Aging", "speculate": speculate, "prefix_cache": True}
    facts = run_engine(
        tiny_model, prompts, run_ahead=True, **settings | tried | CIRCUMSTANCES[name]
    )
    assert_circumstance_arose(name, facts)
    assert facts.outputs == run_engine(tiny_model, prompts, **settings).outputs


def test_priority_comes_from_files_python_and_clients(tiny_model, folder):
    (folder / "lines.csv").write_text("prompt,priority\na,2\nb,\nc,-1\n")
    lines = [{"prompt": "a", "priority": 2}, {"prompt": "b"}, {"prompt": "c", "priority": -1}]
    (folder / "lines.jsonl").write_text("\n".join(map(json.dumps, lines)))
    settings = {"model": tiny_model, "device": "cpu", "policy": "priority", "max_tokens": 2}
    for source in ({"workload": "lines.csv"}, {"workload": "lines.jsonl"}, {"requests": lines}):
        assert admissions(run(RunConfig(**settings, **source)).id) == [2, 1, 0]
    assert admissions(run(RunConfig(**settings, requests=lines, priority=3)).id) == [2, 0, 1]
    assert read_completion({"prompt": "a", "priority": -4}).output == {"priority": -4}


def test_a_column_of_priority_labels_is_unused_and_a_fraction_is_refused(folder):
    (folder / "tickets.csv").write_text("prompt,priority\na,high\nb,low\n")
    assert "priority" in str(
        document("preview", "--workload=tickets.csv", "--model=qwen3-0.6b", "--random-weights")[
            "notes"
        ]
    )
    (folder / "lines.jsonl").write_text('{"prompt": "a", "priority": 0.5}')
    with pytest.raises(InputError, match=r"priority.*whole number"):
        load_dataset(RunConfig(workload="lines.jsonl"))
