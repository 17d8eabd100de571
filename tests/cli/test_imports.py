"""What the commands load, seen in one new interpreter that goes from the lightest to the rest."""

import subprocess
import sys

import pytest

from recorded_runs import record_run
from stepscope.cli import COMMANDS, main

pytestmark = pytest.mark.slow

PROGRAM = """
import contextlib, sys
from stepscope.cli import COMMANDS, main

def check(after, *unwanted):
    assert not (loaded := set(unwanted) & set(sys.modules)), f"{after} loaded {loaded}"

saved, far, near, model = sys.argv[1:]
for command in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
check("--help", "torch", "pandas", "sqlalchemy", "streamlit")

assert main(["runs"]) == main(["runs", "--json"]) == 0
check("runs", "torch", "pandas", "streamlit")

assert main(["open", saved]) == main(["compare", far, near]) == 0
from stepscope.config import RunConfig
from stepscope.workloads.preview.preview import preview
assert preview(RunConfig(model=model, prompts="Hi"), None, False).exact
check("open, compare or a preview", "torch", "transformers")
"""


def test_no_command_loads_a_large_library_that_it_can_do_without(tiny_model, tmp_path):
    far, near, saved = record_run(), record_run(), str(tmp_path / "saved")
    assert main(["save", far, "--output", saved]) == main(["delete", far, "--yes"]) == 0
    words = [sys.executable, "-c", PROGRAM, saved, far, near, tiny_model]
    said = subprocess.check_output(words, text=True)
    assert said.count("usage: ") == len(COMMANDS) + 1
    assert "Outputs identical." in said
