"""Installing as a user does, into a clean environment outside the checkout.

It downloads every dependency, so it is left out of `make test`. `make test-install` runs it.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from browser import serving, visiting
from stepscope import RunConfig
from stepscope.store import open_store
from stepscope.worker.submit import submit
from waiting import eventually

CHECKOUT = Path(__file__).parents[2]
pytestmark = [pytest.mark.browser, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.check_call([sys.executable, "-m", "venv", folder])
    return folder / "bin"


def pip(programs, *words):
    subprocess.check_call([programs / "pip", "--quiet", *words], cwd=programs)


def install(programs, *requirements):
    pip(programs, "uninstall", "--yes", "stepscope")
    pinned = ["--constraint", CHECKOUT / "constraints.txt"]
    pip(programs, "install", "--no-compile", *pinned, *requirements)


def assert_it_works(programs, chromium, folder, model):
    def stepscope(*words):
        return subprocess.check_output([programs / "stepscope", *words], cwd=folder)

    with (
        serving(folder, [programs / "stepscope", "--port", "0"]) as server,
        visiting(chromium, server.url) as page,
    ):
        run_id = submit(RunConfig(model=model, prompts="Hi", max_tokens=4, ignore_eos=True))
        eventually(lambda: open_store().run(run_id).ended)
        assert open_store().run(run_id).error is None
        page.goto(f"/run?id={run_id}")
        page.locator(".live-chart .trace").first.wait_for(state="attached")
    again = json.loads(stepscope("again", run_id, "--profile", "1:3", "--json"))
    assert (again["status"], again["summary"]["output_tokens"]) == ("finished", 4)
    assert json.loads(stepscope("trace", again["id"], "--json"))["operators"]
    stepscope("report", run_id, "--output", "report.html")
    stepscope("open", CHECKOUT / "tests" / "history" / "data" / "h100_first_format.stepscope")

    began = time.perf_counter()
    stepscope("--help")
    print(f"--help took {time.perf_counter() - began:.2f} s")


def test_a_wheel_beside_hugging_faces_kernels(programs, chromium, tmp_path, tiny_model):
    pip(programs, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    install(programs, *tmp_path.glob("stepscope-*.whl"), "kernels")
    subprocess.check_call([programs / "python", "-c", "from kernels import get_kernel"], cwd="/")
    assert_it_works(programs, chromium, tmp_path, tiny_model)


def test_a_git_url_without_triton(programs, chromium, tmp_path, tiny_model):
    install(programs, f"git+{CHECKOUT.as_uri()}")
    pip(programs, "uninstall", "--yes", "triton", "kernels")
    assert_it_works(programs, chromium, tmp_path, tiny_model)
