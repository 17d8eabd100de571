"""A server that misbehaves never looks better for it, and never gets the key elsewhere."""

import asyncio
import re
import socket

import pytest
from aiohttp import web

import stepscope
from stand_in_servers import MODEL, plain_answer, standing_in
from stepscope import InputError, RunConfig, cli
from stepscope.export.html_report import run_html
from stepscope.store import open_store

pytestmark = pytest.mark.slow
KEY = "sk-very-secret-0123456789"
WAIT_S = 0.02
TEN = {"workload": "synthetic:requests=10,input=4,output=3", "slo": ["e2e_p99<20s"]}


async def too_many(stream):
    return web.json_response({"error": {"message": "Slow down"}}, status=429)


async def hang(stream):
    await asyncio.sleep(60)


async def only_ping(stream):
    while True:
        await stream.raw(b": ping\n\n")
        await asyncio.sleep(0.05)


async def hang_up(stream):
    stream.drop()


async def drop(stream):
    await stream.text("a")
    stream.drop()


async def end_quietly(stream):
    await stream.text("a")


async def answer_whole(stream):
    return web.json_response({"choices": [{"text": "a", "finish_reason": "length"}]})


async def stop_early(stream):
    await stream.text("a")
    await stream.finish(1, "stop")


def for_two_in_ten(fault):
    async def answer(stream):
        return await (fault(stream) if stream.number % 5 == 4 else plain_answer(stream, WAIT_S))

    return answer


def run(server, **settings):
    return stepscope.run(RunConfig(url=server.url, **settings))


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (too_many, "answered 429: Slow down"),
        (hang, "no output for 1 s"),
        (only_ping, "no output for 1 s"),
        (hang_up, "connection failed"),
        (drop, "dropped the stream"),
        (end_quietly, "dropped the stream"),
        (answer_whole, "did not stream"),
    ],
)
def test_a_failure_is_recorded_not_retried_and_counts_as_infinitely_slow(fault, error):
    with standing_in(for_two_in_ten(fault)) as server:
        report = run(server, request_timeout=1, **TEN)
    summary, failed = report.summary, [each for each in report.requests if each.error]
    assert len(server.bodies) == 10
    assert [(each.finish_reason, each.e2e_ms) for each in failed] == [("failed", None)] * 2
    assert error in failed[0].error and error in report.warnings[0]
    assert summary.failed_requests == 2 and "2 of 10 requests failed" in report.warnings[0]
    assert summary.ttft_p50_ms >= 1000 * WAIT_S and summary.e2e_p50_ms >= 3000 * WAIT_S
    assert summary.ttft_p99_ms is summary.e2e_p90_ms is summary.longest_gap_ms is None
    assert summary.output_tokens_per_s == pytest.approx(8 * 3 / summary.duration_s)
    assert (summary.slo_met, report.slo.good_requests) == (False, 8)


def test_a_report_lists_an_unbounded_tail():
    with standing_in(for_two_in_ten(too_many)) as server:
        html = run_html(open_store(), run(server, **TEN).id)
    assert re.search(r"p99 time to first token</t[dh]>\s*<td[^>]*>unbounded<", html)


def test_an_answer_that_keeps_coming_outlasts_the_timeout():
    with standing_in(lambda stream: plain_answer(stream, 0.1)) as server:
        assert run(server, prompts=["Hi"], max_tokens=15, request_timeout=1).status == "finished"


def test_an_answer_shorter_than_was_asked_for_has_no_e2e_and_earns_no_goodput():
    with standing_in(for_two_in_ten(stop_early)) as server:
        report = run(server, **TEN)
    short = [each for each in report.requests if each.output_tokens == 1]
    assert [each.e2e_ms for each in short] == [None, None]
    assert "after 1 token, of the 3" in short[0].ending
    assert "ended 2 answers before the length" in report.warnings[0]
    assert (report.summary.e2e_p99_ms, report.summary.slo_met) == (None, False)
    assert report.slo.good_requests == 8


def test_an_answer_may_end_early_if_no_length_was_asked_for():
    with standing_in(stop_early) as server:
        report = run(server, prompts=["Hi"])
    assert report.requests[0].finish_reason == "eos" and report.summary.short_answers == 0


def test_too_many_tokens_and_no_count_are_warned_of():
    async def answer(stream):
        for _ in range(5):
            await stream.text("a")
        await stream.text("", "stop")

    with standing_in(answer) as server:
        long, uncounted, *_ = run(server, prompts=["Hi"], max_tokens=2).warnings
    assert "past max_tokens" in long and "no token count" in uncounted


def test_a_run_fails_if_no_request_completed():
    with standing_in(too_many) as server:
        report = run(server, **TEN)
    assert report.status == "failed" and "429" in report.error
    assert report.summary.ttft_p50_ms is None
    assert report.table()["status"].tolist() == [429] * 10


@pytest.mark.parametrize("model", [[], ["--model", MODEL]])
def test_a_server_that_is_not_there_fails_the_run_at_once(model, capsys):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        assert cli.main(["run", "Hi", "--url", url, *model]) == 1
    assert f"Cannot connect to {url}" in capsys.readouterr().err
    assert [each.status for each in open_store().runs()] == ["failed"]


def test_a_server_that_lists_no_models_needs_one_named():
    with standing_in(routes={"/v1/models": lambda _: web.Response(text="<html>")}) as server:
        assert "name one" in run(server, prompts=["Hi"]).error
        assert run(server, prompts=["Hi"], model="mine", max_tokens=1).status == "finished"


def test_a_side_that_failed_requests_is_never_found_faster():
    with standing_in(lambda stream: plain_answer(stream, 0.2)) as server:
        slow = [run(server, **TEN) for _ in range(2)]
        server.answer = for_two_in_ten(too_many)
        failing = [run(server, **TEN) for _ in range(2)]
    for compared in (stepscope.compare(slow, failing), stepscope.compare(failing, slow)):
        assert compared.speed.verdict == "unknown" and "gets no verdict" in compared.sentences[0]
        assert any("2 of 10 requests failed" in warning for warning in compared.warnings)


def test_one_repeat_with_an_unbounded_tail_is_not_left_out_of_its_side():
    with standing_in() as server:
        clean = [run(server, **TEN) for _ in range(3)]
        server.answer = for_two_in_ten(too_many)
        failing = run(server, **TEN)
    compared = stepscope.compare(clean[:2], [clean[2], failing])
    assert compared.results.e2e_p99_ms[1] == {"values": [], "ratio": None, "interval": None}
    assert len(compared.results.e2e_p50_ms[1]["values"]) == 2
    assert "unbounded" in compared._repr_html_()
    assert any("reports no prefix hits" in warning for warning in compared.warnings)


@pytest.mark.parametrize("clip", [False, True])
def test_a_server_with_room_for_less_is_not_found_faster_for_it(clip):
    async def answer(stream):
        await asyncio.sleep(len(stream.body["prompt"]) / 4000)
        await plain_answer(stream)

    requests = [{"prompt_length": length, "output_length": 2} for length in (10, 2000)]
    sides = []
    for room in (4096, 64, 64):
        with standing_in(answer, model={"id": MODEL, "max_model_len": room}) as server:
            sides.append([run(server, requests=requests, clip=clip) for _ in range(2)])
    large, small, also_small = sides
    assert "gets no verdict" in stepscope.compare(large, small).sentences[0]
    assert "gets no verdict" not in stepscope.compare(small, also_small).sentences[0]
    assert (small[0].summary.ttft_p99_ms is None) != clip
    assert ("Clipped 1" if clip else "Too long") in small[0].warnings[0]


def test_an_answer_that_a_proxy_held_back_has_no_tpot():
    async def all_at_once(stream):
        token = b'data: {"choices": [{"text": "a"}]}\n\n'
        end = (
            b'data: {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": 20}}'
        )
        await stream.raw(20 * token + end + b"\n\n")

    with standing_in(all_at_once) as server:
        report = run(server, prompts=["Hi"], max_tokens=20, slo=["tpot_p99<5ms"])
    assert (report.summary.tpot_p50_ms, report.summary.slo_met) == (None, False)
    assert "fewer chunks than tokens" in report.warnings[0]


def test_metrics_are_asked_for_again_after_a_failure():
    pages = iter([web.Response(status=503)])
    routes = {"/metrics": lambda _: next(pages, web.Response(text="sglang:token_usage 0.5\n"))}
    with standing_in(lambda stream: plain_answer(stream, 0.3), routes=routes) as server:
        assert run(server, prompts=["Hi"], max_tokens=5).summary.peak_kv_usage == 0.5


def test_a_sweep_with_a_password_in_one_url_is_refused_whole(capsys):
    urls = "url=http://me:secret@127.0.0.1:1,http://127.0.0.1:1"
    assert cli.main(["sweep", "Hi", "--vary", urls]) == 2
    assert "secret" not in capsys.readouterr().err and not open_store().experiments.all()


def test_a_run_that_is_interrupted_before_its_start_is_left_to_no_worker(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("stepscope.worker.in_process.run_here", interrupted)
    assert cli.main(["run", "Hi", "--url", "http://127.0.0.1:1"]) == 130
    assert [each.status for each in open_store().runs()] == ["cancelled"]


def test_the_key_is_sent_but_never_stored_or_printed_even_if_the_server_repeats_it(
    monkeypatch, stepscope_home, capsys
):
    async def repeat_key(stream):
        said = {"error": {"message": f"{'.' * 280} {stream.request.headers['Authorization']}"}}
        if stream.number % 2:
            return web.json_response(said, status=401)
        return await stream.event(said)

    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    with standing_in(repeat_key) as server:
        cli.main(["run", "a", "b", "--url", server.url, "--json"])
    assert {key for _, key in server.seen} == {f"Bearer {KEY}"}
    files = [path.read_bytes() for path in stepscope_home.rglob("*") if path.is_file()]
    assert KEY[:8].encode() not in b"".join(files) + "".join(capsys.readouterr()).encode()


@pytest.mark.parametrize("path", ["/v1/models", "/v1/chat/completions", "/metrics"])
def test_neither_a_redirect_nor_a_proxy_is_followed(path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with standing_in() as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        moved = {"Location": elsewhere.url.removesuffix("/v1") + path}
        with standing_in(
            routes={path: lambda _: web.Response(status=307, headers=moved)}
        ) as server:
            report = run(server, prompts=["Hi"], max_tokens=1)
    assert elsewhere.seen == []
    assert report.status == "finished" if path == "/metrics" else "redirect" in report.error


def test_a_saved_runs_url_is_contacted_only_once_the_user_has_given_it(
    tmp_path, monkeypatch, capsys
):
    saved = str(tmp_path / "theirs.stepscope")
    with standing_in() as server:
        theirs = run(server, prompts=["Hi"], max_tokens=2)
        assert cli.main(["again", theirs.id]) == 0  # the user gave this one
        cli.main(["save", theirs.id, "--output", saved])
        monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "mine"))
        server.seen.clear()
        cli.main(["open", saved])
        opened = stepscope.load(theirs.id)
        assert (opened.summary, opened.requests) == (theirs.summary, theirs.requests)
        assert cli.main(["again", theirs.id, "--max-tokens", "1"]) == 2
        assert "came in a saved run" in capsys.readouterr().err
        config = opened.config.changed(prompts=["a", "b"], slo=["e2e_p50<1s"])
        for start in (stepscope.run, stepscope.sweep, stepscope.capacity):
            with pytest.raises(InputError, match="came in a saved run"):
                start(config)
        assert server.seen == []
        assert cli.main(["again", theirs.id, "--url", server.url]) == 0
        assert stepscope.run(config.changed(url=server.url)).status == "finished"
