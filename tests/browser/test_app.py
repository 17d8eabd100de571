"""`streamlit run app.py` gives the same page, with a worker and the same safe settings."""

import sys
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from browser import serving, visiting
from stepscope.config import RunConfig
from stepscope.ui.run.feed import FeedQuery
from stepscope.worker.submit import submit

APP = Path(__file__).parents[2] / "app.py"
STREAMLIT_RUN = [sys.executable, "-m", "streamlit", "run", str(APP), "--server.port", "0"]


@pytest.mark.browser
def test_streamlit_run(chromium, tmp_path, tiny_model):
    with serving(tmp_path, STREAMLIT_RUN) as server:
        process = psutil.Process(server.pid)
        listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
        run_id = submit(RunConfig(model=tiny_model, prompts="Hello", max_tokens=4))
        with visiting(chromium, server.url, color_scheme="dark") as page:
            page.goto(f"/run?id={run_id}")
            expect(page.locator(".st-key-run-status")).to_contain_text("Finished")
            # The dark theme's text colour, so our options and our copy of Plotly are both in use.
            expect(page.locator(".xtitle").first).to_have_css("fill", "rgb(228, 233, 242)")
            assert page.request.get("/_stcore/host-config").json()["allowedOrigins"] == []
            feed = FeedQuery(id=run_id).url
            assert page.request.get(feed).status == 204
            for path in "/", feed:
                foreign = page.request.get(path, headers={"Origin": "http://localhost:1"})
                assert foreign.status == 403
        workers = process.children()
    assert workers and not any(worker.is_running() for worker in workers)
