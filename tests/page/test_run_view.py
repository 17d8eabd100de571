"""What the run page reads again at each refresh, and what it keeps."""

import pytest

from recorded_runs import record_run
from stepscope.store import open_store
from stepscope.ui.run_view import view_of


@pytest.mark.parametrize(("status", "read"), [("running", [0, 0, 1]), ("finished", [0, 1])])
def test_only_a_run_that_has_ended_is_read_once(status, read):
    run, asked = open_store().run(record_run())._replace(status=status), []

    def row_at(reader, step):
        asked.append(step)
        return reader.step(step)

    assert [view_of(run).read(row_at, step).step for step in (0, 0, 1)] == [0, 0, 1]
    assert asked == read
