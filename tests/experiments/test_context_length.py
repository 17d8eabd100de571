import argparse
import shlex

import pytest

from recorded_runs import record_run
from scripted_pages import scripted
from stepscope.charts.experiments import context_figure
from stepscope.cli.commands import sweep
from stepscope.config.flags import settings_from
from stepscope.experiments import context_length
from stepscope.experiments.context_length import MEASURES, context_against_models, context_curves
from stepscope.experiments.control import start
from stepscope.experiments.plan import Plan, parse_vary
from stepscope.experiments.progress import progress_of
from stepscope.store import open_store
from stepscope.ui.pages.experiments.context_length import sweep_command
from stepscope.ui.widgets.text import literal
from stepscope.worker.in_process import run_here


def test_only_attention_takes_more_memory_as_the_context_grows(monkeypatch):
    monkeypatch.setattr(context_length, "CPU_LENGTHS", (24, 8))
    monkeypatch.setattr(context_length, "ANSWER_TOKENS", 2)
    monkeypatch.setattr(context_length, "REPEATS", 1)
    store = open_store()
    with store.owners.hold() as owner:
        experiment_id = start(store, context_against_models(on_gpu=False), owner)
        for run in progress_of(store, experiment_id).runs:
            run_here(run.id, owner)
    growth = {}
    for curve in context_curves(progress_of(store, experiment_id)):
        short, long = curve.points
        assert (short.context_tokens, long.context_tokens) == (8, 24)
        assert short.memory_bytes > 0 and short.step_ms > 0
        growth[curve.label] = (long.memory_bytes - short.memory_bytes) / 16
    layer = 2 * 256 * 4  # keys and values of width 256, in float32
    assert growth == {
        "attention-mini": 6 * layer,
        "sliding-mini": 6 * layer,  # both lengths are within its window
        "latent-mini": 6 * (64 + 16) * 4,
        "recurrent-mini": 0,
        "hybrid-mini": layer,
    }

    script = "from stepscope.ui.pages.experiments.page import experiments_page; experiments_page()"
    monkeypatch.setattr(
        "stepscope.ui.pages.experiments.page.MAX_SIDES", 5
    )  # as with all four lengths
    app = scripted(script, id=experiment_id)
    assert not app.run().exception
    assert [each.value for each in app.subheader] == [each.title for each in MEASURES]
    assert len(app.table[0].value) == 10
    assert literal("hybrid-mini (random weights)") in app.caption[0].value


def test_each_repeat_is_drawn_beside_the_typical():
    store, workload = open_store(), "synthetic:requests=1,input=8,output=4"
    experiment = store.experiments.create(None, {}, {"workload": [workload]}, 2)
    for repeat, step_ms in enumerate((10, 90)):
        placement = {"experiment_id": experiment.id, "combination": 0, "repeat": repeat}
        record_run((8,), 4, step_ms=step_ms, placement=placement)
    line, dots = context_figure(context_curves(progress_of(store, experiment.id)), MEASURES[1]).data
    assert (*line.y, *sorted(dots.y)) == pytest.approx((30, 10, 90))


def test_its_command_line_plans_the_same():
    plan = context_against_models(on_gpu=True)
    sweep.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(shlex.split(sweep_command(plan))[2:])
    typed = {"vary": parse_vary(args.vary), "repeats": args.repeats, "warmup": args.warmup}
    assert Plan.parse({"base": settings_from(args), **typed}) == plan
    assert all(combination.config for combination in plan.combinations())
