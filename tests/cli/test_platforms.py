"""Windows and macOS by simulation, and locales that are not UTF-8, each in a new interpreter."""

import json
import os
import subprocess
import sys

import pytest

from recorded_runs import record_run
from stepscope.cli import COMMANDS
from stepscope.store import open_store
from warm_processes import command

pytestmark = pytest.mark.slow

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
# The standard library is loaded first, since it would look for Windows' own modules.
WINDOWS = """
import importlib.metadata, runpy, shutil, signal, sys
del signal.SIGKILL
sys.platform = "win32"
"""
MACOS = """
import os, sys, zoneinfo, urllib.request, torch, psutil
sys.platform = "darwin"
sys.modules["triton"] = None
for name in ("sched_getaffinity", "sched_setaffinity", "pipe2", "memfd_create", "eventfd",
             "pidfd_open", "posix_fadvise", "posix_fallocate", "fdatasync", "O_TMPFILE"):
    vars(os).pop(name, None)
del psutil.Process.cpu_affinity

from pathlib import Path
Path.stat, Path.open = (
    lambda self, *rest, call=call, **more: call(
        Path("/absent") if self.parts[1:2] in (("proc",), ("sys",)) else self, *rest, **more
    )
    for call in (Path.stat, Path.open)
)
import stepscope.ui.server.app, stepscope.worker.service, stepscope.serving.server
from stepscope.cli import main
sys.exit(main())
"""


def python(*words, **variables):
    return subprocess.run(
        [sys.executable, *map(str, words)], env=os.environ | variables, capture_output=True
    )


@pytest.mark.parametrize(
    "start",
    [
        "from stepscope.cli import main; sys.exit(main())",
        "runpy.run_module('stepscope', run_name='__main__')",
        "import stepscope\ntry: stepscope.run\nexcept stepscope.InputError as e: sys.exit(e)",
    ],
    ids=["command", "module", "Python"],
)
def test_windows_gets_one_line_that_names_wsl(start):
    ran = python("-c", WINDOWS + start)
    (line,) = ran.stderr.splitlines()
    assert ran.returncode == 1 and b"WSL" in line


def test_macos_runs_on_its_cpu(tiny_model):
    words = "run", "Hi", "--model", tiny_model, "--max-tokens=2", "--json"
    ran = python("-c", MACOS, *words, CUDA_VISIBLE_DEVICES="")
    assert ran.returncode == 0, ran.stderr.decode()
    setup = json.loads(ran.stdout)["setup"]
    assert (setup["device"], setup["fallback"]) == ("cpu", None)


def test_an_ascii_locale_takes_and_gives_utf8(tmp_path):
    run_id, saved = record_run(), tmp_path / "Zoë.stepscope"
    for words in (["label", run_id, "--name", "Zoë 日本"], ["save", run_id, "--output", saved]):
        ran = python("-m", "stepscope", *words, **ASCII)
        assert ran.returncode == 0, ran.stderr
    assert saved.exists() and open_store().run(run_id).name == "Zoë 日本"
    assert "Zoë 日本".encode() in python("-m", "stepscope", "runs", **ASCII).stdout


def test_no_command_fails_on_a_stream_that_lacks_its_characters():
    run_id = record_run()
    command("label", run_id, "--name", "Zoë 🙂")
    commands = [[name, "--help"] for name in COMMANDS] + [["show", run_id], ["runs"]]
    program = f"""
import contextlib
from stepscope.cli import main
for words in {commands}:
    with contextlib.suppress(SystemExit):
        assert main(words) == 0
main(["show", "{run_id}", "--json"])
"""
    ran = python("-c", program, **ASCII)
    assert (ran.returncode, ran.stderr) == (0, b"")
    assert json.loads(ran.stdout.splitlines()[-1])["name"] == "Zoë 🙂"
