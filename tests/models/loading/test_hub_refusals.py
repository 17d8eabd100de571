"""A hub that refuses, is busy, or is slow or silent."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from mock_hub import COMMIT, MODEL, WEIGHTS, fetch, files_of
from stepscope.errors import InputError
from waiting import PATIENCE_S

pytestmark = pytest.mark.slow

BRANCH, LISTING, HEAD, BODY = "/revision/", "/tree/", "HEAD", f"GET /{MODEL}/resolve/"
AT_ONCE = {"Retry-After": 0}
EXPIRED = {"X-Error-Message": "The token is expired"}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("stepscope.models.loading.hub.TIMEOUT_S", 2)


@pytest.mark.parametrize(
    ("request_words", "status", "headers", "reason"),
    [
        (BRANCH, 404, {"X-Error-Code": "RepoNotFound"}, "has no such model"),
        (BRANCH, 401, {}, "has no such model.* private"),
        (HEAD, 401, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (LISTING, 403, {"X-Error-Message": "Not in your region"}, "403 Not in your region"),
        (BRANCH, 429, AT_ONCE, "limiting the rate.* Try again later"),
        (BODY, 429, {"Retry-After": 3600}, "limiting the rate.* in 3600 s"),
        (HEAD, 429, {"RateLimit": '"resolvers";r=0;t=250'}, "limiting the rate.* in 250 s"),
        (LISTING, 503, AT_ONCE, "failed while serving.* .503 Service Unavailable"),
        (BRANCH, 200, {}, "could not be downloaded"),  # a captive portal
    ],
)
def test_a_refusal_gives_its_reason(hub, request_words, status, headers, reason):
    hub.intercept = lambda request: request_words in request and (status, headers)
    with pytest.raises(InputError, match=reason) as caught:
        fetch()
    assert MODEL in str(caught.value)


def test_a_rejected_token_is_named_and_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.intercept = lambda request: (401, EXPIRED)
    with pytest.raises(InputError, match=r"rejected your token.* is expired") as caught:
        fetch()
    assert "hf_secret" not in str(caught.value)


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"offline mode.* HF_HUB_OFFLINE"):
        fetch()
    assert not hub.requests


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match=r"could not be reached.* refused"):
            fetch()


def test_every_request_is_retried_after_a_rate_limit(hub):
    hub.intercept = lambda request: hub.requests.count(request) < 3 and (429, AT_ONCE)
    assert files_of(fetch()) == hub.files
    assert set(Counter(hub.requests).values()) == {3}


@pytest.mark.parametrize("request_words", [BRANCH, HEAD])
def test_a_silent_hub_times_out(hub, impatient, request_words):
    hub.fall_silent(request_words)
    with pytest.raises(InputError, match="timed out"):
        fetch()


@pytest.mark.parametrize("xet", [False, True])
def test_a_hub_that_falls_silent_within_a_file_times_out(hub, impatient, xet):
    def send(name, data, stream):
        stream.write(data[:1000] if name == WEIGHTS else data)
        if name == WEIGHTS:
            hub.closing.wait()

    hub.xet, hub.send = xet, send
    with pytest.raises(InputError, match="timed out"):
        fetch()
    assert not hub.parts()


@pytest.mark.parametrize("xet", [False, True])
def test_a_slow_download_is_not_cut_off_nor_is_one_that_waits_for_it(hub, impatient, xet):
    hub.xet, fractions = xet, []
    under_way = hub.trickle(seconds=4)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(fetch, progress=fractions.append)
        assert under_way.wait(PATIENCE_S)
        assert files_of(fetch(f"{MODEL}@{COMMIT}")) == files_of(slow.result()) == hub.files
    assert fractions == sorted(fractions) and any(0.1 < each < 0.9 for each in fractions)
