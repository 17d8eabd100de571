"""Reading streams at known times, with no server."""

import json

import pytest

from stepscope.config.requests.output import OutputSettings
from stepscope.remote.answer import Answer
from stepscope.workloads.prepared import PreparedRequest

DONE = b"data: [DONE]\n\n"


def event(text=None, finish=None, count=None, **delta):
    choices = (
        [] if text is None else [{"delta": {"content": text, **delta}, "finish_reason": finish}]
    )
    usage = None if count is None else {"prompt_tokens": 9, "completion_tokens": count}
    document = json.dumps({"choices": choices, "usage": usage}, ensure_ascii=False)
    return f"data: {document}\n\n".encode()


def read(reads, **settings):
    """Due at 0.75 s and sent at 1. `reads` is the bytes by their time."""
    request = PreparedRequest(
        3, [], OutputSettings(max_tokens=6, **settings), "Hi", None, 0.75, None
    )
    answer = Answer(request, 1.0, str)
    chunks = [chunk for time_s, data in reads.items() if (chunk := answer.read(data, time_s))]
    answer.close()
    return answer, [chunk[2:] for chunk in chunks], *answer.facts(99.0)


def test_an_empty_first_chunk_is_no_token_and_a_chunk_may_hold_several():
    reads = {
        2: event("", role="assistant"),
        3: event("a"),
        4: event("bcde"),
        5: event("f", "length"),
    }
    _, chunks, end, response = read(reads | {8: event(count=6), 9: DONE})
    assert chunks == [(3, 1, "a"), (4, 1, "bcde"), (5, 1, "f")]
    assert end == (3, "length", None, "abcdef", 6, 1.0, 3, 5, None)
    assert (response.late_ms, response.counted, response.prompt_tokens) == (250, True, 9)


def test_running_counts_tell_a_token_with_no_text_from_an_empty_chunk():
    reads = {2: event("", count=0), 3: event("", count=1), 4: event("é!", count=4)}
    _, chunks, end, _ = read(reads | {5: event("", "stop", 5), 6: event(count=5) + DONE})
    assert chunks == [(3, 1, ""), (4, 3, "é!"), (5, 1, "")]
    assert (end.finish_reason, end.first_token_s, end.last_token_s) == ("eos", 3, 5)


@pytest.mark.parametrize(("count", "last_s"), [(2, 3), (3, 4)])
def test_an_empty_last_chunk_is_waited_for_only_if_it_may_hold_a_token(count, last_s):
    _, chunks, end, _ = read({2: event("a"), 3: event("b"), 4: event("", "stop", count) + DONE})
    assert (len(chunks), end.last_token_s, end.output_tokens) == (2, last_s, count)


def test_an_answer_of_one_token_with_no_text_ends_with_its_finish_reason():
    _, _, end, _ = read({2: event(""), 4: event("", "stop"), 5: event(count=1) + DONE})
    assert (end.finish_reason, end.first_token_s, end.last_token_s) == ("eos", 4, 4)


def test_events_that_came_together_are_one_chunk():
    _, chunks, _, _ = read({2: event("a") + event("b"), 3: event("c", "length") + DONE})
    assert chunks == [(2, 2, "ab"), (3, 1, "c")]


def test_a_stream_reads_the_same_however_it_is_split_and_whatever_its_line_ends():
    whole = b": ping\n\n" + event("é\u2028") + b"event: x\n" + event("😀", "length", 2) + DONE
    whole = whole.replace(b'"usage"', b'\ndata: "usage"')
    whole = whole.replace(b"\n", b"\r\n").replace(b"data: ", b"data:")
    _, chunks, end, _ = read({2 + index: whole[index : index + 1] for index in range(len(whole))})
    assert [text for *_, text in chunks] == ["é\u2028", "😀"]
    assert (end.finish_reason, end.output_tokens) == ("length", 2)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_output_but_is_not_sent_back(field):
    answer, _, end, _ = read({2: event("", **{field: "Hm. "}), 3: event("Yes", "stop") + DONE})
    assert (end.first_token_s, end.text, answer.reply) == (2, "Hm. Yes", "Yes")


def test_without_a_count_the_chunks_stand_in():
    _, _, end, response = read({2: event("ab"), 3: event("c", "stop") + DONE}, stop=["x"])
    assert (end.finish_reason, end.output_tokens, response.counted) == ("stop", 2, False)


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (b"", "dropped the stream"),
        (b'data: {"choices": [{"delta": {"content": "b', "dropped the stream"),
        (
            b'data: {"error": {"message": "Engine died"}}\n\n' + DONE,
            "failed the request: Engine died",
        ),
        (b'data: {"object": "error", "message": "Old vLLM"}\n\n' + DONE, "Old vLLM"),
        (b'error: {"code": 500, "message": "Old llama.cpp"}\n\n' + DONE, "request: Old llama.cpp"),
        (b'event: error\ndata: {"message": "boom"}\n\n' + DONE, "request: boom"),
        (event("b", count=2) + DONE, "dropped the stream"),
        (event("", "abort") + DONE, "gave the request up: abort"),
        (b"data: <html>\n\n", "not in OpenAI's format"),
        (event("", "length", -1), "not in OpenAI's format"),
        (b"data: " + b"x" * 5 * 2**20, "over 4 MiB"),
        (event("x") * 2000, "far past max_tokens"),
    ],
    ids=range(12),
)
def test_a_stream_that_goes_wrong_fails_and_keeps_what_came(ending, error):
    _, _, end, _ = read({2: event("a"), 3: ending})
    assert end.finish_reason == "failed" and error in end.error
    assert end.text.startswith("a") and end.first_token_s == 2


def test_an_answer_with_no_token_is_no_success():
    _, _, end, _ = read({2: event("", "stop", 0) + DONE})
    assert (end.finish_reason, end.first_token_s) == ("failed", None)


@pytest.mark.parametrize(("count", "reason"), [(6, "length"), (2, "eos")])
def test_a_total_stands_in_for_a_finish_reason(count, reason):
    assert read({2: event("a"), 3: event(count=count) + DONE})[2].finish_reason == reason
