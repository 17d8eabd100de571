"""Data folders that earlier versions wrote. They are never made anew."""

import json
import shutil

import pytest

from keep_data_folder import KEPT, facts
from stepscope.cli import main
from stepscope.store import open_store


@pytest.mark.parametrize("kept", sorted(KEPT.iterdir()), ids=lambda path: path.stem)
def test_it_opens_whole(kept, stepscope_home, tmp_path):
    shutil.unpack_archive(kept, stepscope_home)
    store = open_store()
    assert facts(store) == json.loads((stepscope_home / "facts.json").read_text())
    (experiment,), (queued,) = store.experiments.all(), store.queue.waiting()
    assert main(["compare", f"experiment:{experiment.id}"]) == 0
    for run in store.runs(status="finished"):
        assert main(["report", run.id, "--output", str(tmp_path / "report.html")]) == 0
        assert main(["save", run.id, "--output", str(tmp_path / "saved")]) == 0
        assert main(["open", str(tmp_path / "saved")]) == 0
    assert store.queue.claim("worker").id == queued
