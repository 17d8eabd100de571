import re

import pytest
from openai import BadRequestError
from playwright.sync_api import expect

from api_servers import OLD_ENDPOINT, api_server
from waiting import eventually

pytestmark = pytest.mark.browser


def test_a_server_is_watched_cancelled_and_replayed(page, server, tiny_model):
    with api_server(server.home.parent, tiny_model) as api:
        page.goto(f"/run?id={api.run_id}&tab=Outputs")
        expect(page.get_by_text("Waiting for a request")).to_be_visible()
        expect(page.get_by_test_id("stCode")).to_have_text(f"{api.url}/v1")
        with pytest.raises(BadRequestError):
            api.chat("Far too long", max_tokens=10**6)
        expect(page.get_by_role("alert")).to_contain_text("Rejected 1 request")
        reply = api.chat("From **a client**", max_tokens=12)
        expect(page.locator(".turn").get_by_text("From **a client**")).to_be_visible()
        api.chat("The newest is shown", max_tokens=1)
        expect(page.locator(".turn").get_by_text("The newest is shown")).to_be_visible()
        expect(page.locator(f".st-key-time-{api.run_id} .live-chart")).to_be_visible()

        page.get_by_role("tab", name="Profile").click()
        page.get_by_role("button", name="Profile the next steps").click()
        expect(page.get_by_text("Waiting to trace up to 5 steps")).to_be_visible()
        api.chat("Fewer steps than were asked for", max_tokens=2)
        expect(page.get_by_role("link", name="Trace of steps")).to_be_visible()
        page.get_by_role("button", name="Stop the server").click()
        page.get_by_role("button", name="Stop it").click()
        assert api.exit_status() == 0

    expect(page.locator(".st-key-run-status")).to_contain_text("Cancelled")
    expect(page.get_by_placeholder("Ask a follow-up")).to_have_count(0)
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_role("heading", name=f"replay-of-{api.run_id}")).to_be_visible()
    (replay,) = api.store.runs(limit=1)
    eventually(lambda: api.store.run(replay.id).ended)
    texts = [end.text for end in api.store.reader(replay.id).request_ends().values()]
    assert reply.choices[0].message.content in texts


def test_a_private_run_says_so_in_place_of_its_tokens(page, server, tiny_model):
    flags = ("--private", "--speculate", "lookahead", "--lookahead", "3,3,3")
    with api_server(server.home.parent, tiny_model, *flags) as api:
        api.chat(max_tokens=12, extra_body={"ignore_eos": True})
    page.goto(f"/run?id={api.run_id}&step=2")
    expect(page.get_by_role("heading", name="Private server")).to_be_visible()
    expect(page.locator(".answer span")).to_have_text(["•"] * 12)
    expect(page.locator(".tree .root")).to_have_text("•")
    page.get_by_role("tab", name="Outputs").click()
    expect(page.locator(".st-key-conversation")).to_contain_text("The prompt had 24 tokens")


@OLD_ENDPOINT
def test_the_page_says_why_a_prefix_missed_and_shows_tool_calls(page, server, tiny_model):
    with api_server(server.home.parent, tiny_model, "--prefix-cache") as api:
        for time in ("09:41", "<b>10:02</b>"):
            api.complete(f"You are a careful agent. It is {time}\nnow.", max_tokens=1)
        page.goto(f"/run?id={api.run_id}&tab=Prefix+cache")
        details = page.locator(".st-key-prefix-miss")
        expect(details).to_contain_text("It shared the first 32 with request 0. Token 33 differs")
        expect(details.locator("mark")).to_have_text(["<b>10:02</b>↵now", "09:41↵now."])

        tools = [{"type": "function", "function": {"name": "boil"}}]
        api.chat(tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0)
        expect(details).to_contain_text("request 2")
        page.get_by_role("tab", name="Outputs").click()
        expect(page.locator(".turn.answering")).to_have_text(
            re.compile(r"assistant callsboil \{\s*\}")
        )
        page.get_by_role("tab", name="Step", exact=True).click()
        expect(page.locator(".st-key-inspector")).to_contain_text(
            "grammar masks for 1 request took"
        )
