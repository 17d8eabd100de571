import json
import signal

import pytest

from recorded_runs import record_run
from stepscope.analysis.results import SPEED, TTFT_P50
from stepscope.charts.experiments import setting_figure, trade_off_figure
from stepscope.cli import main
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.experiments import control
from stepscope.experiments.plan import Plan
from stepscope.experiments.progress import progress_of
from stepscope.experiments.results import best_trade_offs
from stepscope.experiments.sides import find_sides
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.worker.in_process import run_here
from stepscope.worker.submit import submit

pytestmark = pytest.mark.slow

CACHES = {"cache": ("static", "dynamic")}


def start(vary=CACHES, repeats=2, **base):
    plan = Plan(base={"prompts": ["hi"], **base}, vary=vary, repeats=repeats)
    return control.start(open_store(), plan)


def queued():
    runs = map(open_store().run, open_store().queue.waiting())
    return [(run.config["cache"], run.repeat) for run in runs]


def finish_next(count, status="finished", error=None):
    store = open_store()
    with store.owners.hold() as owner:
        for _ in range(count):
            store.finish(store.queue.claim(owner).id, status, error)


def test_warm_ups_come_first_and_repeats_are_interleaved():
    start(tag="mine")
    assert queued() == [(cache, repeat) for repeat in (None, 0, 1) for cache in CACHES["cache"]]
    assert {(run.warmup, *run.tags) for run in open_store().runs()} == {(True,), (False, "mine")}


def test_a_typed_prompt_goes_ahead_of_an_experiment():
    start()
    typed = submit(RunConfig(prompts=["now"]))
    assert open_store().queue.waiting()[0] == typed


def test_a_grid_in_which_nothing_can_run_is_refused_and_leaves_nothing():
    with pytest.raises(InputError, match="max_batch cannot be"):
        start({"max_batch": ("0", "-1")})
    assert open_store().experiments.all() == []


def test_cancel_keeps_what_finished_and_resume_queues_the_rest():
    store, experiment = open_store(), start()
    finish_next(3)
    control.cancel(store, experiment)
    assert progress_of(store, experiment).standing == "Stopped: 1 of 4 repeats done"
    assert len(store.runs()) == 3
    control.resume(store, experiment)
    assert queued()[:2] == [("static", None), ("dynamic", None)]
    assert sorted(queued()[2:]) == [("dynamic", 0), ("dynamic", 1), ("static", 1)]
    finish_next(5)
    assert progress_of(store, experiment).standing == "Finished: 4 of 4 repeats done"


def test_resume_makes_good_a_run_whose_process_died():
    store, experiment = open_store(), start()
    finish_next(2)
    with store.owners.hold() as owner:
        store.queue.claim(owner)
    finish_next(3)
    assert progress_of(store, experiment).state == "stopped"
    assert "died" in progress_of(store, experiment).errors[0]
    control.resume(store, experiment)
    assert queued() == [("static", None), ("static", 0)]
    finish_next(2)
    assert progress_of(store, experiment).errors == []
    assert not any(side.left_out for side in find_sides(store, [f"experiment:{experiment}"]))


def with_more_repeats(store):
    """A finished experiment, whose two added repeats of each side are next in the queue."""
    experiment = start()
    finish_next(6)
    control.repeat_sides(store, find_sides(store, [f"experiment:{experiment}"]), 2)
    finish_next(2)
    return experiment


@pytest.mark.parametrize("on_its_page", [True, False])
def test_cancelling_added_repeats_leaves_an_experiment_finished(on_its_page):
    experiment = with_more_repeats(store := open_store())
    finish_next(1)
    finish_next(1, "cancelled")
    if on_its_page:
        control.cancel(store, experiment)
    else:
        store.queue.cancel(*store.queue.waiting())
    assert progress_of(store, experiment).standing == "Finished: 5 of 5 repeats done"


def test_added_repeats_that_fail_are_reported_and_can_be_retried(capsys):
    experiment = with_more_repeats(store := open_store())
    finish_next(4, "failed", "Out of memory.")
    assert progress_of(store, experiment).standing == "Finished: 4 of 8 repeats done, 4 failed"
    assert main(["experiments", experiment, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [run["error"] for run in printed["combinations"][0]["failed"]] == ["Out of memory."] * 2
    assert printed["comparison"]["warnings"][0].startswith("cache=static leaves out 2 runs, failed")
    control.resume(store, experiment)
    finish_next(6)
    assert progress_of(store, experiment).standing == "Finished: 8 of 8 repeats done"


def test_deleting_an_experiment_takes_its_runs_and_no_others():
    store, experiment, other = open_store(), start(), record_run()
    with pytest.raises(InputError, match="Cancel it first"):
        control.delete(store, experiment)
    finish_next(6)
    control.delete(store, experiment)
    assert [run.id for run in store.runs()] == [other]
    for again_from_another_tab in (control.cancel, control.delete):
        again_from_another_tab(store, experiment)
    assert [run.id for run in store.runs()] == [other]


def test_more_repeats_join_their_own_sides():
    store, experiment = open_store(), start({"cache": ("none",)})
    finish_next(3)
    single = record_run(cache="static", tag="unrelated")
    record_run(tag=["group", "unrelated"])
    sides = find_sides(store, [single, "tag:group", f"experiment:{experiment}"])
    references = control.repeat_sides(store, sides, 2)
    assert [cache for cache, _ in queued()] == ["static", "dynamic", "none"] * 3
    finish_next(9)
    caches = [[run.config["cache"] for run in side.runs] for side in find_sides(store, references)]
    assert caches == [["static"] * 3, ["dynamic"] * 3, ["none"] * 4]
    assert sum("unrelated" in run.tags for run in store.runs()) == 2
    assert progress_of(store, experiment).standing == "Finished: 4 of 4 repeats done"


def test_the_ready_made_comparison_gives_both_caches_the_same_requests_and_memory():
    static, dynamic = (each.config for each in control.static_against_dynamic({}).combinations())
    assert static.changed(cache="dynamic") == dynamic
    assert static.cache == "static"
    assert static.kv_tokens and static.max_length


def test_the_pareto_front_holds_the_points_that_nothing_beats():
    points = [(30, 300), (10, 100), (20, 90), (10, 50), (40, 300), (25, 200), (25, 200)]
    assert sorted(best_trade_offs(points)) == [0, 1, 5, 6]


def test_the_figures_plot_each_repeat_where_its_setting_lies():
    store = open_store()
    experiment = store.experiments.create(
        None, {"prompts": ["hi"]}, {"max_batch": ["8", "1"]}, 2
    ).id
    for combination, step_ms in enumerate([5, 20]):
        for repeat in range(2):
            placement = {"experiment_id": experiment, "combination": combination, "repeat": repeat}
            record_run(step_ms=step_ms, placement=placement)
    progress = progress_of(store, experiment)
    dots, line = setting_figure(progress, "max_batch", SPEED).data
    assert dots.x == (1, 1, 8, 8)
    assert line.y == pytest.approx((90, 360))  # 36 tokens in the time of 20 decode steps
    best, beaten = trade_off_figure(progress, TTFT_P50).data
    assert (best.text, beaten.text) == (("max_batch=8",), ("max_batch=1",))


def sweep(capsys, *arguments):
    status = main(["sweep", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out or "null")


def test_a_sweep_needs_no_page_and_goes_on_past_what_cannot_run(tiny_model, capsys):
    vary = ["--vary", "cache=static,dynamic,paged", "--vary", "kv-tokens=16,256"]
    status, printed = sweep(
        capsys, "Hello there", "--model", tiny_model, "--max-tokens", 4, *vary, "--repeats", 2
    )
    assert (status, printed["status"]) == (0, "finished")
    combinations = printed["combinations"]
    assert [len(each["runs"]) for each in combinations] == [0, 2, 0, 2, 0, 0]
    assert "16" in combinations[0]["error"]
    assert "cache cannot be 'paged'" in combinations[4]["error"]
    assert printed["comparison"]["outputs"]["identical"]
    assert main(["compare", f"experiment:{printed['id']}"]) == 0


def test_a_long_name_does_not_hide_what_was_varied(tiny_model, capsys):
    flags = ["--max-tokens", "1", "--name", "Long " * 30, "--repeats", "1", "--no-warmup"]
    assert main(["sweep", "hi", "--model", str(tiny_model), "--vary=seed=11,22", *flags]) == 0
    progress = capsys.readouterr().err
    assert main(["runs"]) == 0
    listing = capsys.readouterr().out
    assert all(seed in text for seed in ("seed=11", "seed=22") for text in (progress, listing))


def test_a_sweep_in_which_every_run_fails_exits_with_1(capsys, monkeypatch):
    def fall_over(*_, **__):
        raise RuntimeError("the device fell over")

    monkeypatch.setattr("stepscope.worker.executor.Executor.execute", fall_over)
    status, printed = sweep(capsys, "hi", "--repeats", 1, "--no-warmup")
    assert (status, printed["status"]) == (1, "failed")


def test_a_sweep_in_which_every_run_is_bad_input_exits_with_2(tmp_path, capsys):
    assert main(["sweep", "hi", "--model", str(tmp_path), "--repeats", "1", "--json"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("stepscope: ")) == ("", 1)
    assert "config.json" in err.splitlines()[-1]


def test_an_interrupted_sweep_resumes(tiny_model, capsys, monkeypatch):
    from stepscope.worker.executor import Executor

    execute, calls = Executor.execute, []

    def interrupted_once(*arguments, **options):
        calls.append(None)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return execute(*arguments, **options)

    monkeypatch.setattr(Executor, "execute", interrupted_once)
    settings = ["hi", "--model", tiny_model, "--max-tokens", 2, "--repeats", 2]
    assert sweep(capsys, *settings, "--vary", "cache=static,dynamic") == (130, None)
    (experiment,) = open_store().experiments.all()
    assert progress_of(open_store(), experiment.id).standing == "Stopped: 1 of 4 repeats done"
    status, printed = sweep(capsys, "--resume", experiment.id)
    assert (status, [len(each["runs"]) for each in printed["combinations"]]) == (0, [2, 2])


def test_an_experiment_on_a_runs_record_outlives_the_file_and_that_run(tiny_model, tmp_path):
    def execute(count=None):
        with store.owners.hold() as owner:
            return [run_here(each, owner).error for each in store.queue.waiting()[:count]]

    store, file = open_store(), tmp_path / "prompts.txt"
    file.write_text("One\nTwo\n")
    original = submit(RunConfig(model=tiny_model, workload=file, max_tokens=1))
    execute()
    file.unlink()
    base = dict(repeatable_config(store, store.run(original)))
    experiment = control.start(store, Plan(base=base, vary=CACHES, repeats=1, warmup=False))
    assert execute(1) == [None]
    control.cancel(store, experiment)
    store.delete(original)
    control.resume(store, experiment)
    assert execute() == [None]
    control.repeat_sides(store, find_sides(store, [f"experiment:{experiment}"]), 1)
    assert execute() == [None] * 4
    assert progress_of(store, experiment).standing == "Finished: 4 of 4 repeats done"
    for run in store.runs():
        assert [row.prompt for row in store.reader(run.id).requests()] == ["One", "Two"]


@pytest.mark.parametrize("setting", ["workload", "model", "draft_model", "medusa_heads", "image"])
def test_an_experiment_resumes_from_another_folder(tmp_path, monkeypatch, setting):
    store, file = open_store(), tmp_path / "mine"
    file.touch()
    monkeypatch.chdir(tmp_path)
    base = {"workload": "synthetic", setting: file.name}
    experiment_id = control.start(store, Plan(base=base, vary={}, repeats=1))
    control.cancel(store, experiment_id)
    monkeypatch.chdir(tmp_path.parent)
    control.resume(store, experiment_id)
    assert [run.config[setting] in (str(file), [str(file)]) for run in store.runs()] == [True] * 2
