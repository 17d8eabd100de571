"""Simulation and capacity, with no GPU."""

import re

import pytest
from playwright.sync_api import expect

from browser import press, query_of, shown_run
from made_profiles import save_profile, simulated
from stepscope import RunConfig, run
from stepscope.store import open_store

pytestmark = pytest.mark.browser

GPU = "NVIDIA H100 80GB HBM3"


def test_one_click_shows_a_simulated_gpu(page):
    page.goto("/")
    press(page, "Watch a simulated H100")
    config = shown_run(page).config
    assert config["simulate"] == "h100" and config["burstiness"] < 1
    expect(page.get_by_role("heading", name=re.compile("^Simulated: "))).to_be_visible()
    expect(page.get_by_text(f"No model ran. Step times on the {GPU} are")).to_be_visible()


def test_a_search_goes_on_through_a_reload_and_gives_replicas(page):
    page.goto("/capacity")
    page.get_by_text("More settings").click()
    page.get_by_role("tab", name="Input").click()
    page.get_by_role("textbox", name="limit", exact=True).fill("40")
    press(page, "Search")
    page.wait_for_url(re.compile(r"/capacity\?id="))
    page.reload()
    answer = page.locator(".st-key-capacity")
    expect(answer).to_contain_text(re.compile(rf"^Simulated {GPU}: (at least )?[\d.]+ req"))
    expect(answer).to_contain_text("too short to show a steady state")
    page.get_by_label("Target rate").fill("0.5")
    page.keyboard.press("Enter")
    expect(answer).to_contain_text("0.5 a second need 1 replica.")
    page.go_back()
    expect(page.get_by_role("link", name=re.compile("ttft_p99<500ms"))).to_be_visible()


def test_what_if_compares_two_simulations_of_a_real_run(page, tiny_model):
    workload = "synthetic:requests=8,input=100,output=20"
    real = run(RunConfig(model=tiny_model, device="cpu", workload=workload, kv_tokens=256))
    page.goto(f"/run?id={real.id}")
    press(page, "What if?")
    page.get_by_role("textbox", name="In place of 256").fill("many")
    press(page.get_by_role("dialog"), "Simulate")
    expect(page.get_by_role("dialog")).to_contain_text("kv_tokens cannot be 'many'")
    page.get_by_role("textbox", name="In place of 256").fill("1024")
    press(page.get_by_role("dialog"), "Simulate")
    expect(page.get_by_text(re.compile("kv_tokens=1024 is .*faster")).first).to_be_visible()
    sides = open_store().runs(experiment_id=query_of(page)["id"])
    assert {(each.config["simulate"], each.config["dtype"]) for each in sides} == {
        ("h100", "bfloat16")
    }


def test_each_replica_has_its_charts_and_the_address_keeps_the_choice(page, tmp_path):
    fleet = simulated(save_profile(tmp_path), (8, 30, 0), (8, 20, 1), (8, 5, 2), replicas=4)
    page.goto(f"/run?id={fleet.id}")
    expect(page.get_by_text("Peaks and capacities are one replica's")).to_be_visible()
    expect(page.get_by_text("1 more replica ran no step.")).to_be_visible()
    expect(page.get_by_text("KV cache allocated (%)")).to_be_visible()

    page.goto(f"/run?id={fleet.id}&step=52&tab=Memory")
    expect(page.locator(".step-bar")).to_contain_text("Step 52, on replica 2, took 10")
    expect(page.get_by_text("Steps 50 to 54 are those of replica 2.")).to_be_visible()
    press(page, "Replica 2")
    page.get_by_role("menuitem", name="Replica 1").click()
    page.wait_for_url(re.compile("replica=1"))
    expect(page.locator(".step-bar")).to_be_hidden()
    page.reload()
    expect(page.get_by_role("button", name="Replica 1")).to_be_visible()
    assert query_of(page) == {"id": fleet.id, "tab": "Memory", "replica": "1"}
