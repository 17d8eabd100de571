"""Sharded runs as users start them: by a command, from the page and behind the API."""

import json

import pytest

from api_servers import OLD_ENDPOINT, api_server
from browser import choose_model, settled
from stepscope.store import open_store
from waiting import eventually
from warm_processes import command, gone, new_forks, start_stepscope

pytestmark = pytest.mark.slow


def answer_in(output):
    return json.loads(output)["requests"][0]


@pytest.fixture
def asking(tiny_model):
    flags = "--raw", "--device=cpu", "--max-tokens=8", "--json"
    return "run", "Hello", "--model", tiny_model, *flags


def test_a_command_answers_as_one_rank_does_and_leaves_no_process(asking, tmp_path):
    log = tmp_path / "log"
    with new_forks() as forks:
        process = start_stepscope(log, *asking, "--tp=2")
        eventually(lambda: not forks())
    process.join()
    assert process.exitcode == 0 and len(open_store().runs()[0].setup.rank_devices) == 2
    assert answer_in(log.read_text())["token_ids"] == answer_in(command(*asking)[1])["token_ids"]


@OLD_ENDPOINT
def test_a_sharded_server_that_is_killed_leaves_no_process(tiny_model, tmp_path, asking):
    with api_server(tmp_path, tiny_model, "--tp=2", cold=True) as server:
        text = server.complete("Hello", max_tokens=8, temperature=0).choices[0].text
        assert server.run.setup.rank_devices == ["cpu", "cpu"]
        server.process.kill()
        assert len(server.helpers) == 2
        eventually(lambda: all(map(gone, server.helpers)))
    assert text == answer_in(command(*asking)[1])["text"]


def test_a_training_is_not_sharded(tmp_path):
    status, _, errors = command("train-medusa", "--output", tmp_path / "heads", "--tp=2")
    assert status == 2 and "--tp" in errors


@pytest.mark.browser
def test_the_page_predicts_a_split_and_runs_it(page, tiny_model):
    from playwright.sync_api import expect

    def enter(tab, name, text):
        page.get_by_role("tab", name=tab, exact=True).click()
        page.get_by_role("textbox", name=name, exact=True).fill(text)
        page.keyboard.press("Enter")

    page.goto("/")
    choose_model(page, "llama-3.1-405b")
    expect(page.get_by_text("The smallest split that fits")).to_be_visible()
    page.get_by_text("More settings").click()
    enter("Sharding", "tp", "3")
    expect(page.get_by_text("Sizes that work: 1, 2, 4, 8.")).to_be_visible()
    enter("Sharding", "tp", "2")
    expect(page.get_by_text("Each of the 2 ranks holds")).to_be_visible()
    settled(page)
    choose_model(page, tiny_model)
    expect(page.get_by_text("one GPU is enough").first).to_be_visible()
    enter("Model", "device", "cpu")
    settled(page)
    enter("Output", "max_tokens", "8")
    settled(page)
    page.get_by_role("button", name="Generate").click()
    page.wait_for_url("**/run?id=*")
    run_id = page.url.partition("id=")[2]
    run = eventually(lambda: (run := open_store().run(run_id)).ended and run)
    assert (run.status, run.setup.rank_devices) == ("finished", ["cpu", "cpu"])
    expect(page.get_by_text("Finished", exact=True)).to_be_visible()
