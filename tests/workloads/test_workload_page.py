import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

IMAGE = "![x](/x.png)"


def test_an_upload_is_previewed_and_can_be_clipped(page, server):
    page.goto("/")
    page.get_by_role("radio", name="Workload", exact=True).click()
    expect(page.get_by_text("16 requests (built-in).")).to_be_visible()

    page.get_by_text("File", exact=True).click()
    upload = page.locator("input[type=file]")
    table = f'\ufeffPrompt;Max tokens;{IMAGE}\r\n"{IMAGE}";4;\r\nGo on;90.000;\r\n'
    upload.set_input_files({"name": "a.csv", "mimeType": "text/csv", "buffer": table.encode()})
    expect(page.get_by_text("2 requests (CSV of prompts).")).to_be_visible()
    expect(page.get_by_text(f"These columns are not used: '{IMAGE}'.")).to_be_visible()
    expect(page.get_by_text("1 of 2 requests will be rejected")).to_be_visible()
    assert [path.name for path in server.home.glob("workloads/*/a.csv")] == ["a.csv"]

    page.get_by_text("clip", exact=True).click()
    expect(page.get_by_text("1 of 2 requests will be clipped")).to_be_visible()

    upload.set_input_files({"name": "b.jsonl", "mimeType": "text/plain", "buffer": b'{"prompt"'})
    expect(page.get_by_text("b.jsonl: line 1: This is not valid JSON")).to_be_visible()
