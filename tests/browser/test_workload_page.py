import pytest
from playwright.sync_api import expect

from workload_files import parquet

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


def test_the_prompt_column_is_picked_from_an_upload(page):
    page.goto("/")
    page.get_by_role("radio", name="Workload", exact=True).click()
    page.get_by_text("File", exact=True).click()
    shard = parquet([{"id": 1, "query": "Why?"}, {"id": 2, "query": "How?"}])
    upload = page.locator("input[type=file]")
    upload.set_input_files({"name": "a.parquet", "mimeType": "text/plain", "buffer": shard})
    expect(page.get_by_text("No prompt is found among 'id', 'query'.")).to_be_visible()

    page.get_by_role("combobox", name="Prompt column").click()
    page.get_by_role("option", name="query").click()
    expect(page.get_by_text("2 requests (the column 'query').")).to_be_visible()
    expect(page.get_by_text("Read as Parquet. These columns are not used: 'id'.")).to_be_visible()

    upload.set_input_files({"name": "b.csv", "mimeType": "text/csv", "buffer": b"text,query\nA,B"})
    expect(page.get_by_text("1 request (texts).")).to_be_visible()
