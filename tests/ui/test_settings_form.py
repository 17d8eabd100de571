import json

import pytest
import streamlit as st

from scripted_pages import scripted
from stepscope.config import RunConfig
from stepscope.config.groups import RepeatSettings, ServingSettings
from stepscope.config.run import SOURCES
from stepscope.models.loading import hub
from stepscope.models.shapes import SHAPES
from stepscope.store import open_store
from stepscope.ui.run.conversation import follow_up
from stepscope.ui.widgets.form.settings import without_unsupported_prefix_cache
from stepscope_storage.run_file.rows import RequestRow


def form_script(initial):
    import streamlit as st

    from stepscope.ui.widgets.form.draft import open_draft
    from stepscope.ui.widgets.form.settings import run_form

    st.session_state["entered"] = run_form(open_draft("form"), initial)


def form(initial=None):
    return scripted(form_script, initial).run()


def first_screen():
    script = "from stepscope.ui.navigation import show_current_page; show_current_page()"
    return scripted(script).run()


def config_in(app):
    assert not app.exception
    return RunConfig.parse(app.session_state["entered"])


def labelled(widgets, label):
    (widget,) = (widget for widget in widgets if widget.label == label)
    return widget


def test_the_untouched_form_has_every_setting_at_its_default():
    app = form()
    config = config_in(app)
    # The page starts no server.
    offered = set(RunConfig.model_fields) - {
        *ServingSettings.model_fields,
        *RepeatSettings.model_fields,
    }
    assert set(app.session_state["entered"]) == offered | set(SOURCES)
    assert "served" not in [box.label for box in app.checkbox]
    assert config == RunConfig(prompts=config.prompts, prefix_cache=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"prompts": "Hi", "stop": ["\n\n", "a\\nb"], "seed": 2**63 - 1, "top_p": 0.123456789},
        {"prompts": "Hi", "kv_memory": "1.5GiB", "profile": "3:5", "logprobs": 0, "graphs": False},
        {"prompts": ["a", "b"], "cache": "static", "dtype": "bfloat16", "rate": 2, "tag": "x"},
        {"requests": [{"prompt_token_ids": [1, 2]}], "model": "qwen3-0.6b", "random_weights": True},
        {"workload": "cache-pressure", "kv_tokens": None, "limit": 2, "pressure": "reserve"},
        {"prompts": "Hi", "system": "", "concurrency": 1},
    ],
)
def test_initial_values_come_back_unchanged(settings):
    initial = RunConfig(**settings)
    assert config_in(form(initial)) == initial


def test_the_static_cache_drops_the_dynamic_caches_settings():
    app = form(RunConfig(prompts="Hi", prefix_cache=True, warm_prefix=True, pressure="reserve"))
    labelled(app.button_group, "Cache").set_value("static").run()
    assert config_in(app) == RunConfig(prompts="Hi", cache="static")


def test_a_built_in_shape_gets_random_weights():
    app = form()
    labelled(app.text_input, "Model").set_value(" llama-3.2-1b ").run()
    assert config_in(app).random_weights


@pytest.mark.parametrize("model", ["recurrent-mini", "hybrid-mini"])
@pytest.mark.parametrize("before", [None, RunConfig(prompts="Hi", prefix_cache=True)])
def test_a_recurrent_model_gets_no_prefix_cache(model, before):
    app = form(before)
    labelled(app.text_input, "Model").set_value(model).run()
    assert config_in(app).model == model and not config_in(app).prefix_cache


@pytest.mark.parametrize(("shape", "cached"), [("attention-mini", True), ("hybrid-mini", False)])
def test_a_model_that_is_not_downloaded_gets_the_prefix_cache_if_it_can(
    monkeypatch, tmp_path, shape, cached
):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    monkeypatch.setattr(hub, "fetch_description", lambda model: tmp_path)
    app = form()
    labelled(app.text_input, "Model").set_value("someone/not-here-yet").run()
    assert without_unsupported_prefix_cache(config_in(app)).prefix_cache == cached


def test_sharding_drops_the_warm_prefix_and_lists_the_sizes_that_work():
    app = form(RunConfig(prompts="Hi", prefix_cache=True, warm_prefix=True))
    labelled(app.text_input, "pp").set_value("2").run()
    config = config_in(app)
    assert config == RunConfig(prompts="Hi", prefix_cache=True, pp=2)
    assert any("tp 1, 3; pp 1, 2, 3, 5, 6, 10, 15, 30; ep 1" in each.value for each in app.caption)
    assert not follow_up(config, RequestRow(0, None, "Hi", [1], {}), "!", "?").warm_prefix


def test_a_built_in_workload_brings_its_settings():
    app = form()
    labelled(app.button_group, "Input").set_value("Workload").run()
    assert config_in(app) == RunConfig(workload="mixed-lengths")


@pytest.mark.parametrize("kind", ["Built-in", "Synthetic"])
def test_an_entry_outlives_its_field_and_a_workloads_suggestion(kind):
    app = form()
    labelled(app.text_input, "kv_tokens").set_value("4,096")
    labelled(app.text_area, "Prompt").set_value("Typed just before the click")
    labelled(app.button_group, "Input").set_value("Workload").run()
    labelled(app.radio, "Kind of workload").set_value(kind).run()
    assert config_in(app).kv_tokens == 4096 and config_in(app).max_length is None
    labelled(app.button_group, "Input").set_value("Prompt").run()
    assert config_in(app).prompts == ("Typed just before the click",)


def test_folded_settings_are_named_and_can_be_undone():
    app = form(RunConfig(prompts="Hi", seed=3))
    labelled(app.text_input, "max_batch").set_value("7")
    labelled(app.text_area, "stop").set_value(" is\n\\n").run()
    assert config_in(app).stop == (" is", "\n")
    named = app.caption[-1].value.replace("\\", "")
    assert "seed=3" in named and "max_batch=7" in named
    labelled(app.button, "Undo my changes").click().run()
    assert config_in(app) == RunConfig(prompts="Hi", seed=3)


def test_a_field_that_is_ruled_out_shows_what_will_run_and_keeps_its_entry():
    app = form(RunConfig(prompts="Hi"))
    labelled(app.checkbox, "prefix_cache").check().run()
    labelled(app.button_group, "Cache").set_value("static").run()
    assert not labelled(app.checkbox, "prefix_cache").value
    labelled(app.button_group, "Cache").set_value("dynamic").run()
    assert labelled(app.checkbox, "prefix_cache").value and config_in(app).prefix_cache


def test_an_answer_that_the_cache_will_cut_is_not_said_to_fit():
    app = first_screen()
    labelled(app.text_input, "kv_tokens").set_value("64").run()
    assert "may be cut short" in app.warning[0].value and not app.success


@pytest.mark.parametrize(
    ("kind", "label", "entry", "message"),
    [
        ("text_area", "Prompt", "", "The prompt is empty"),
        ("text_input", "temperature", "warm", "temperature cannot be"),
    ],
)
def test_generate_explains_bad_input_and_queues_nothing(kind, label, entry, message):
    app = first_screen()
    labelled(getattr(app, kind), label).set_value(entry)
    labelled(app.button, "Generate").click().run()
    (error,) = app.error
    assert message in error.value and not app.exception
    assert open_store().runs() == []


def test_a_prompt_that_will_not_fit_is_reported_before_generate():
    app = first_screen()
    labelled(app.text_input, "kv_tokens").set_value("16").run()
    (error,) = app.error
    assert "16 tokens" in error.value


def test_a_raw_prompts_follow_up_continues_the_text():
    config = RunConfig(prompts="One,", raw=True, name="First", profile="0:1")
    turn = follow_up(config, RequestRow(0, None, "One,", [1], {}), " two,", " three,")
    assert turn == RunConfig(
        requests=[{"prompt": "One, two, three,", "raw": True}], raw=True, clip_side="start"
    )


def test_a_click_on_generate_outlives_a_rerun_and_an_error_spends_it(monkeypatch):
    app = first_screen()
    labelled(app.text_area, "Prompt").set_value("")
    labelled(app.button, "Generate").click().run()
    labelled(app.text_area, "Prompt").set_value("Mended").run()
    assert open_store().runs() == []

    reruns = iter([st.rerun])
    monkeypatch.setattr("stepscope.ui.pages.new_run.page.predict", lambda _: next(reruns, str)())
    labelled(app.button, "Generate").click().run()
    assert [run.config["prompts"] for run in open_store().runs()] == [["Mended"]]
