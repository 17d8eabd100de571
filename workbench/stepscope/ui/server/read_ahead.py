"""Reading a run while the browser is still loading the page that will ask for it."""

from contextlib import suppress

from stepscope.store import open_store
from stepscope.ui.run.panels.memory import first_map
from stepscope.ui.run.step_charts import steps_within
from stepscope.ui.run.view import view_of
from stepscope_storage.errors import StoreError


def read_ahead(run_id: str) -> None:
    """What the run page shows first. If that cannot be read, the page will say why."""
    with suppress(StoreError):
        run = open_store().run(run_id)
        if run.ended and (view := view_of(run)):
            steps_within(view)
            if view.setup.kv_bytes_per_token:
                first_map(view)
