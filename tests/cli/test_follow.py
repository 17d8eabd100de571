import io
import sys

from recorded_runs import step_row
from stepscope.cli.follow import following
from stepscope.store import open_store
from stepscope_storage.catalog.records import NewRun
from stepscope_storage.run_file.rows import RequestEnd, StepRecord, TokenRow
from waiting import eventually

ERASE_LINE = "\r\x1b[K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_on_a_terminal_progress_gives_way_to_the_answer_as_it_grows(monkeypatch):
    terminal, store = Terminal(), open_store()
    monkeypatch.setattr(sys, "stderr", terminal)
    (run_id,) = store.queue.submit([NewRun({})])
    with store.owners.hold() as owner, following(store, run_id, terminal):
        sink = store.recorder(store.queue.claim(owner))
        store.queue.report(run_id, "Downloading", 0.25)
        eventually(lambda: terminal.getvalue().endswith("Downloading… 25%"))
        sink.add_step(StepRecord(step_row(), [], [], [TokenRow(0, 0, 0, 1, 0, 0, "ok\x1b", None)]))
        eventually(lambda: "ok" in terminal.getvalue())
        sink.end_request(RequestEnd(0, "length", None, "ok\x1b EN", 1, 0.0, 0.1, 0.1, None))
        sink.close()
    assert terminal.getvalue().split(ERASE_LINE)[-1] == "ok\\x1b EN\n"
