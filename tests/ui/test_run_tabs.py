"""The run page's tabs, on unusual runs."""

import pytest

from recorded_runs import record, record_run, step_row
from scripted_pages import scripted
from stepscope.store import open_store
from stepscope.ui.run.conversation import conversation_parts
from stepscope.ui.run.view import view_of
from stepscope_storage.run_file.rows import RequestEnd, RequestRow, StepRecord


def tab(run_id, name):
    script = "from stepscope.ui.pages.run import run_page; run_page()"
    app = scripted(script, id=run_id, tab=name).run()
    assert not app.exception
    return app


def run_of_token_ids(device_ms=1.0):
    def write(sink):
        sink.add_request(RequestRow(0, None, None, list(range(1000)), {"max_tokens": 1}))
        row = step_row(step_ms=2.0, device_ms=device_ms, prefill_tokens=1000, time_s=0.002)
        sink.add_step(StepRecord(row, [0, 0, 1000], [], []))
        sink.end_request(RequestEnd(0, "length", None, "", 1, 0.0, 0.002, 0.002, None))

    return record(write)


def test_a_run_that_ended_before_its_profile_says_so():
    (note,) = tab(record_run(profile=(50, 53)), "Profile").info
    assert note.value == "There is no trace of steps 50 to 52: the run ended after 14 steps."


@pytest.mark.parametrize(
    ("device_ms", "said"), [(1.0, "50% of the step"), (3.0, "began in the step before")]
)
def test_device_time_is_never_more_than_all_of_the_step(device_ms, said):
    shown = "".join(
        str(each.proto) for each in tab(run_of_token_ids(device_ms), "Step").get("html")
    )
    assert said in shown and "150%" not in shown


def test_outputs_have_text_columns_only_if_there_is_text():
    (with_text,), (without,) = (
        tab(run_id, "Outputs").dataframe for run_id in (record_run(), run_of_token_ids())
    )
    assert set(with_text.value) - set(without.value) == {"prompt", "answer"}


def test_a_prompt_of_token_ids_leaves_room_for_the_answer():
    view = view_of(open_store().run(run_of_token_ids()))
    assert " 10 11 [976 more] 988 989 " in conversation_parts(view, 0)["prompt"]
