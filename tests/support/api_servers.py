"""`stepscope serve` as a real process, and the official client for it."""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stepscope.store import open_store
from stepscope_storage.store import Store
from waiting import PATIENCE_S, eventually
from warm_processes import living_forks, start_stepscope

MODEL = "tiny"
# The client warns of /v1/completions, which load generators still use.
OLD_ENDPOINT = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@dataclass(frozen=True)
class ApiServer:
    url: str
    run_id: str
    store: Store
    process: BaseProcess
    helpers: set[psutil.Process]
    """The API's process, and any ranks."""
    log: Path
    client: openai.OpenAI
    http: httpx.Client

    @property
    def reader(self):
        return self.store.reader(self.run_id)

    @property
    def run(self):
        return self.store.run(self.run_id)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model=MODEL, prompt=prompt, **options)

    def chat(self, content="Hello", **options):
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(model=MODEL, messages=messages, **options)

    def recorded_end(self, reply):
        """The record's end of a reply's first choice."""
        request = int(reply.id.rpartition("-")[2])
        return eventually(lambda: self.reader.request_ends(request, request + 1))[request]

    def metric(self, *names, **labels):
        """The sum, in one scrape, over the names and the labels that are not given."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        chosen = [s for s in samples if s.name in names and labels.items() <= s.labels.items()]
        assert {sample.name for sample in chosen} == set(names)
        return sum(sample.value for sample in chosen)

    def exit_status(self):
        self.process.join(PATIENCE_S)
        return self.process.exitcode


@contextmanager
def api_server(folder, model, *flags, key="any", cold=False):
    """It records into `folder`/home."""
    log = folder / "serve.log"
    log.write_text("")
    earlier = living_forks()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_HOME", str(folder / "home"))
        store = open_store()
        naming = ("--model", model, "--served-model-name", MODEL, "--device", "cpu")
        process = start_stepscope(log, "serve", "--port", 0, *naming, *flags, cold=cold)

    def announced():
        assert process.is_alive(), log.read_text()
        return re.search(r"Run (\w+) is serving .* at (\S+)/v1 ", log.read_text())

    try:
        run_id, url = eventually(announced).groups()
        helpers = {each for each in living_forks() - earlier if each.pid != process.pid}
        headers = {"Authorization": f"Bearer {key}"}
        with (
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client,
            httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S) as http,
        ):
            yield ApiServer(url, run_id, store, process, helpers, log, client, http)
    finally:
        process.terminate()
        process.join(PATIENCE_S)
        process.kill()
