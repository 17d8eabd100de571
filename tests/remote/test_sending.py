"""What a remote run sends, and when."""

import asyncio
import base64
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import PIL.Image
import pytest
from aiohttp import web

import stepscope
from stand_in_servers import MODEL, plain_answer, standing_in
from stepscope import InputError, RunConfig
from stepscope.config.flags import command_line
from stepscope.store import open_store
from tiny_vision import image_part, save_picture
from waiting import eventually

pytestmark = pytest.mark.slow


def run(server, **settings):
    return stepscope.run(RunConfig(url=server.url, **settings))


def lengths(count, prompt=4, output=2, **more):
    return [{"prompt_length": prompt, "output_length": output, **more}] * count


def test_a_prompt_goes_as_a_chat_to_the_first_model_with_only_the_settings_that_are_set():
    with standing_in() as server:
        report = run(server, prompts=["Hi"], system="Be brief", max_tokens=3)
    assert server.bodies == [
        {
            "model": MODEL,
            "messages": [
                {"role": "system", "content": "Be brief"},
                {"role": "user", "content": "Hi"},
            ],
            "max_tokens": 3,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]
    (request,), summary = report.requests, report.summary
    assert (report.kind, report.status, report.config.model) == ("remote", "finished", MODEL)
    assert (request.text, request.prompt_tokens, request.output_tokens) == ("w0 w1 w2 ", 7, 3)
    assert request.prompt_token_ids == request.token_ids == []
    assert (summary.steps, summary.prompt_tokens, summary.output_tokens) == (0, 7, 3)
    unknown = summary.peak_memory_bytes, summary.evictions, summary.prefix_hit_tokens, report.setup
    assert unknown == (None,) * 4 and report.table("steps").empty


def test_sampling_settings_and_raw_prompts_are_passed_on():
    given = {"temperature": 0.5, "top_k": 9, "top_p": 0.9, "stop": ["x"], "seed": 4}
    with standing_in() as server:
        run(server, prompts=["Once"], raw=True, max_tokens=1, **given)
    assert server.bodies[0].items() >= (given | {"prompt": "Once"}).items()


def test_a_trace_keeps_its_lengths_its_shared_prefixes_and_its_times():
    prefixes, times = [[1, 2], [1, 3], [4, 5]], [0, 0.3, 0.6]
    requests = [
        {"prompt_length": 40, "output_length": 2, "prefix_ids": ids, "prefix_id_tokens": 20}
        | {"arrival_s": time_s}
        for ids, time_s in zip(prefixes, times, strict=True)
    ]
    with standing_in() as server:
        table = run(server, requests=requests).table()
    first, second, third = (body["prompt"] for body in server.bodies)
    assert len(first) == len(second) == len(third) == 40
    assert first[:20] == second[:20] and first[20] != second[20] and first[0] != third[0]
    assert all(body["ignore_eos"] and body["max_tokens"] == 2 for body in server.bodies)
    assert (table["late_ms"] >= 0).all()
    assert (table["arrival_s"] - table["late_ms"] / 1000).tolist() == pytest.approx(times)


def test_concurrency_is_a_limit_and_without_one_there_is_none():
    with standing_in(partial(plain_answer, wait_s=0.03)) as server:
        run(server, requests=lengths(9), concurrency=3)
    assert (len(server.bodies), server.peak_in_flight) == (9, 3)

    async def once_all_have_come(stream):
        while len(server.bodies) < 150:
            await asyncio.sleep(0.02)
        await plain_answer(stream)

    with standing_in(once_all_have_come) as server:
        report = run(server, requests=lengths(150), request_timeout=30)
    assert (server.peak_in_flight, report.summary.failed_requests) == (150, 0)


def test_a_later_turn_holds_the_servers_answer_and_is_not_sent_after_a_failure():
    async def answer(stream):
        if stream.body["messages"][0]["content"] == "Bad":
            return web.Response(status=500)
        return await plain_answer(stream)

    requests = [{"prompt": text, "later_turns": ["More", "Again"]} for text in ("Good", "Bad")]
    with standing_in(answer) as server:
        report = run(server, requests=requests, turns=3, max_tokens=1, concurrency=1)
    chats = [[message["content"] for message in body["messages"]] for body in server.bodies]
    assert chats[2:] == [["Good", "w0 ", "More", "w0 ", "Again"], ["Bad"]]
    assert [each.finish_reason for each in report.requests] == ["length"] * 3 + ["failed"] * 3


@pytest.mark.parametrize(("has_tokenizer", "length"), [(True, 3), (False, 5)])
def test_a_recorded_answer_is_measured_by_the_server_or_else_estimated(has_tokenizer, length):
    def tokenize(body):
        return web.json_response({"tokens": [0] * len(body["prompt"].split())})

    with standing_in(routes={"/tokenize": tokenize} if has_tokenizer else {}) as server:
        report = run(server, requests=[{"prompt": "Hi", "recorded_answer": "Hello there, friend"}])
    assert server.bodies[0]["max_tokens"] == length
    assert any("estimated" in warning for warning in report.warnings) != has_tokenizer


def test_the_servers_limit_rejects_or_clips_a_trace():
    requests = lengths(1, 100, 4) + lengths(1)
    with standing_in(model={"id": MODEL, "max_model_len": 64}) as server:
        rejected = run(server, requests=requests).requests[0]
        clipped = run(server, requests=requests, clip=True).summary
    assert rejected.finish_reason == "rejected" and "the server takes 64" in rejected.error
    assert sorted(len(body["prompt"]) for body in server.bodies) == [4, 4, 60]
    assert clipped.clipped_requests == 1


def test_an_image_goes_inside_the_request(tmp_path):
    PIL.Image.new("RGB", (5, 3), "red").save(path := tmp_path / "red.bmp")
    with standing_in() as server:
        run(server, prompts=["What?"], image=[path], max_tokens=1)
    image, text = server.bodies[0]["messages"][0]["content"]
    data = base64.b64decode(image["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert (PIL.Image.open(io.BytesIO(data)).size, text["text"]) == ((5, 3), "What?")


def test_llama_cpp_may_use_its_cache_only_for_what_this_run_has_begun_alike():
    prompts = ["a" * 70 + "1", "b" * 70, "a" * 70 + "2"]
    with standing_in(model={"id": MODEL, "owned_by": "llamacpp"}) as server:
        for _ in range(2):
            run(server, prompts=prompts, max_tokens=1, concurrency=1)
    assert [body["cache_prompt"] for body in server.bodies] == [False, False, True] * 2


def test_a_built_in_workload_leaves_its_cache_settings_behind():
    with standing_in() as server:
        report = run(server, workload="shared-prefix", max_tokens=1)
    assert report.summary.requests > 2 and server.peak_in_flight <= 2
    assert command_line(report.config) == (
        f"stepscope run --url {server.url} --workload shared-prefix --model {MODEL} --max-tokens 1"
    )


def test_the_servers_name_for_its_model_is_not_taken_for_a_file_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / MODEL).mkdir()
    with standing_in() as server:
        assert run(server, prompts=["Hi"], max_tokens=1).config.model == MODEL
        other = run(server, prompts=["Hi"], max_tokens=1, model="other")
    assert [body["model"] for body in server.bodies] == [MODEL, "other"]
    assert any("does not list other" in warning for warning in other.warnings)


def test_a_url_can_be_added_to_a_config_and_taken_away():
    local = RunConfig(prompts=["Hi"], max_tokens=1)
    with standing_in() as server:
        assert stepscope.run(local.changed(url=server.url, name="a")).config.model == MODEL
        assert RunConfig(url=server.url, prompts=["Hi"], max_tokens=1).changed(url=None) == local


def test_the_servers_counters_count_from_the_runs_start():
    def metrics(_):
        sent = len(server.bodies)
        lines = {"num_preemptions_total": 40 + sent, "kv_cache_usage_perc": sent / 10}
        return web.Response(text="".join(f"vllm:{name} {n}\n" for name, n in lines.items()))

    with standing_in(routes={"/metrics": metrics}) as server:
        report = run(server, requests=lengths(3))
    assert (report.summary.evictions, report.summary.peak_kv_usage) == (3, 0.3)
    assert report.table("server")["running"].isna().all()


def test_a_cancelled_run_keeps_what_came_and_lists_what_was_never_sent():
    async def stall(stream):
        await stream.text("So far")
        await asyncio.sleep(60)

    def cancel_once_recorded():
        (live,) = eventually(store.runs)
        eventually(lambda: store.reader(live.id).text(0))
        seen.append(stepscope.load(live.id).summary.output_tokens)
        store.queue.cancel(live.id)

    store, seen = open_store(), []
    threading.Thread(target=cancel_once_recorded).start()
    with standing_in(stall) as server:
        report = run(server, requests=lengths(3), concurrency=1)
    assert (report.status, seen, len(server.bodies)) == ("cancelled", [1], 1)
    assert [(r.finish_reason, r.text) for r in report.requests] == [
        ("cancelled", "So far"),
        *[("cancelled", "")] * 2,
    ]


def test_a_client_that_cannot_keep_up_says_so(monkeypatch):
    from stepscope.remote.bodies import Bodies

    quick = Bodies.of
    monkeypatch.setattr(Bodies, "of", lambda *args: time.sleep(0.05) or quick(*args))
    with standing_in() as server:
        report = run(server, requests=lengths(20))
    assert report.summary.client_late_p99_ms > 800
    assert "sent requests up to" in report.warnings[0] and "read chunks" in report.warnings[0]


def test_it_runs_inside_a_running_event_loop_as_in_a_notebook():
    async def cell():
        return run(server, requests=lengths(1))

    with standing_in() as server, ThreadPoolExecutor(1) as kernel:
        assert kernel.submit(asyncio.run, cell()).result().status == "finished"


@pytest.mark.parametrize(
    "setting", [{"cache": "static"}, {"speculate": "ngram"}, {"simulate": "h100"}, {"logprobs": 1}]
)
def test_a_setting_that_the_server_would_not_follow_is_refused(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} is for our own engine"):
        RunConfig.parse({"prompts": ["Hi"], "url": "http://127.0.0.1:1/v1", **setting})


@pytest.mark.parametrize("typed", ["", "/", "/v1/", "/v1/chat/completions", "/v1/completions"])
def test_a_url_is_taken_as_people_paste_it(typed):
    assert RunConfig(prompts=["Hi"], url=f" http://[::1]:80{typed}").url == "http://[::1]:80/v1"


@pytest.mark.parametrize(
    "url",
    [
        "host:8000",
        "file:///secret",
        "http://",
        "http://h:secret",
        "http://a:secret@h",
        "http://h?secret",
    ],
)
def test_a_faulty_url_is_refused_without_being_quoted(url):
    with pytest.raises(InputError, match="url") as refusal:
        RunConfig.parse({"prompts": ["Hi"], "url": url})
    assert "secret" not in str(refusal.value)


def test_a_chats_own_images_cannot_go_with_the_runs(tmp_path):
    picture = save_picture(tmp_path / "a.png", 8, 8)
    chat = [{"role": "user", "content": [image_part(picture)]}]
    with standing_in() as server, pytest.raises(InputError, match="images of its own"):
        run(server, requests=[{"messages": chat}], image=[picture])
