"""Retakes the README's picture from a real run of the first-run model: python docs/screenshot.py"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from stepscope.store import open_store

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from browser import serving, visiting

PICTURE = Path(__file__).parent / "images" / "run.png"
WINDOW = {"viewport": {"width": 1400, "height": 1080}, "device_scale_factor": 1.5}

with (
    tempfile.TemporaryDirectory() as folder,
    serving(Path(folder)) as server,
    sync_playwright() as playwright,
    playwright.chromium.launch(executable_path=shutil.which("chromium")) as chromium,
    visiting(chromium, server.url, **WINDOW) as page,
):
    page.goto("/")
    page.get_by_role("radio", name="Workload").click()
    page.get_by_role("combobox", name="Built-in workload").click()
    page.get_by_role("option", name="Cache under pressure").click()
    page.get_by_text("Six answers outgrow").wait_for()
    page.get_by_role("button", name="Generate").click()
    page.wait_for_url("**/run?id=*")
    # Drawing a live run would take processor time from the model, and show in its step times.
    address = page.url
    page.goto("about:blank")
    os.environ["STEPSCOPE_HOME"] = str(server.home)
    while not (run := open_store().runs()[0]).ended:
        time.sleep(1)
    assert run.status == "finished", run.error
    page.goto(address)
    page.locator(".live-chart .trace").first.wait_for(state="attached")
    page.wait_for_timeout(5000)
    page.screenshot(path=PICTURE)
print(f"{PICTURE}: {PICTURE.stat().st_size // 1000} kB")
