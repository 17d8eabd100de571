"""A real H100 run that release 0.1.0 upgraded. Its stored JSON lacks the keys added since."""

import json
from pathlib import Path

from recorded_runs import record_run
from stepscope.cli import main
from stepscope.store import open_store

SAVED = Path(__file__).parent / "data" / "h100_run_file_3.stepscope"


def test_it_opens_whole_and_can_be_compared(capsys):
    def said(*command):
        capsys.readouterr()
        assert main([*command, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert main(["open", str(SAVED)]) == 0
    (run,) = open_store().runs()

    shown = said("show", run.id)
    assert shown["environment"]["device_name"] == "NVIDIA H100 80GB HBM3"
    assert (shown["summary"]["steps"], len(shown["requests"][0]["token_ids"])) == (64, 64)
    assert said("trace", run.id)["kernel_count"] == 333
    assert any("H100" in warning for warning in said("compare", run.id, record_run())["warnings"])
