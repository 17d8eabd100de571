"""The history page's columns, and its form for running a run again."""

import json

from recorded_runs import record_run
from scripted_pages import scripted


def test_the_page_predicts_the_memory_of_a_repeat_with_changes():
    shape = {"model": "llama-3.2-1b", "random_weights": True, "dtype": "bfloat16"}
    script = "from stepscope.ui.pages.again import again_page; again_page()"
    app = scripted(script, id=record_run(**shape)).run()
    (capacity,) = (each for each in app.text_input if each.label == "kv_tokens")
    capacity.set_value("1024").run()
    assert (app.metric[0].label, app.metric[0].value) == ("KV cache", "32 MiB")


def test_the_page_explains_its_columns_and_rounds_no_setting():
    record_run(step_ms=0.25, temperature=0.25)
    app = scripted("from stepscope.ui.pages.history import history_page; history_page()").run()
    (columns,) = (each for each in app.multiselect if each.label == "Columns")
    columns.set_value(["tpot_p50_ms", "steps", "temperature"]).run()
    shown = json.loads(app.dataframe[0].proto.columns)
    titles = "Median time per token (ms)", "Steps", "temperature"
    formats = [shown[title].get("type_config", {}).get("format") for title in titles]
    assert formats == ["%,.2f", "%,.0f", None]
    assert all(shown[title]["help"] for title in titles)
