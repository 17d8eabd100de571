"""What clipping keeps of a prompt, and that the record says so."""

import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from stepscope import RunConfig, run
from stepscope.analysis.given_prompt import clipping_sentence, given_messages
from stepscope.analysis.report import run_report
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.workloads.encoding import ByteTokenizer
from stepscope.workloads.preview.preview import preview
from stepscope_storage.run_file.rows import RequestRow
from tiny_models import byte_tokenizer
from workload_helpers import arrivals_of, requests_of


def chat_of(system, *turns):
    roles = ["system", *["user", "assistant"] * len(turns)]
    return [{"role": r, "content": text} for r, text in zip(roles, (system, *turns), strict=False)]


def ids_of(chat):
    return byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


CHAT = chat_of("Be brief.", "One? " * 9, "Yes. " * 9, "Two?", "No.", "Three?")
NEWER, NEWEST = [CHAT[0], *CHAT[3:]], [CHAT[0], CHAT[-1]]


@pytest.fixture
def clipped(tiny_model):
    def request(room, spec, **settings):
        settings |= {"clip": True, "max_tokens": 1, "tokenizer": ModelTokenizer(tiny_model)}
        return requests_of(capacity=room + 1, requests=[spec], **settings)[0]

    return request


@pytest.mark.parametrize(
    ("longer", "short_by", "expected"),
    [(CHAT, 0, CHAT), (CHAT, 1, NEWER), (NEWER, 0, NEWER), (NEWER, 1, NEWEST), (NEWEST, 0, NEWEST)],
)
def test_a_chat_loses_only_the_oldest_turns_that_it_must(clipped, longer, short_by, expected):
    request = clipped(len(ids_of(longer)) - short_by, {"messages": CHAT})
    assert (request.prompt_token_ids, request.messages) == (ids_of(expected), CHAT)


@pytest.mark.parametrize(
    ("system", "question", "side", "kept"),
    [
        ("Be brief.", "abcdefghij" * 9, "end", ("Be brief.", "abcde")),
        ("Be brief.", "abcdefghij" * 9, "start", ("Be brief.", "fghij")),
        ("Rules. " * 20, "Why?", "start", ("Rules. Rul", "Why?")),
        ("Rules. " * 20, "abcdefghij" * 20, "end", ("Rules", "abcde")),
    ],
)
def test_then_the_longest_message_is_cut(clipped, system, question, side, kept):
    expected, chat = ids_of(chat_of(*kept)), chat_of(system, "Old", "Older", question)
    assert clipped(len(expected), {"messages": chat}, clip_side=side).prompt_token_ids == expected


@pytest.mark.parametrize(
    ("side", "text", "ids"), [("end", "<s>abc", [0, 1, 2, 3]), ("start", "<s>żj", [6, 7, 8, 9])]
)
def test_a_raw_prompt_and_token_ids_lose_the_chosen_side(clipped, side, text, ids):
    raw = clipped(4, {"prompt": "abcdefghżj", "raw": True}, clip_side=side)
    assert byte_tokenizer().decode(raw.prompt_token_ids) == text
    vast = {"prompt_token_ids": list(range(10)) * 8000}
    assert clipped(4, vast, clip_side=side).prompt_token_ids == ids


def test_a_template_that_is_too_long_itself_is_cut_as_tokens(clipped):
    request = clipped(5, {"messages": CHAT})
    assert (request.prompt_token_ids, request.cut.kept) == (ids_of(CHAT)[:5], None)


def test_tokens_of_uneven_lengths_fill_the_room_in_a_few_tries():
    words = Tokenizer(models.WordLevel({"?": 0}, "?"))
    words.pre_tokenizer, read = pre_tokenizers.Whitespace(), []

    class Words(ByteTokenizer):
        def encode(self, text, *, add_special_tokens):
            read.append(text)
            return words.encode(text).ids

    rng = random.Random(0)
    text = " ".join("x" * rng.randint(1, 12) for _ in range(900))
    (request,) = requests_of(capacity=501, prompts=text, max_tokens=1, clip=True, tokenizer=Words())
    ((_, end),) = request.cut.kept
    assert len(request.prompt_token_ids) == len(text[:end].split()) == 500
    assert len(read) <= 10


def test_a_later_turn_keeps_its_question():
    spec = {"prompt": "a" * 30, "later_turns": ["And then?"]}
    arrivals = arrivals_of(capacity=48, requests=[spec], turns=2, max_tokens=10, clip=True)
    arrivals.due(0)
    arrivals.ended(0, "b" * 10, 1.0)
    assert bytes(arrivals.due(1.0)[0].prompt_token_ids) == b"And then?"


def test_the_record_the_preview_and_a_repeat_agree_on_a_clipped_chat(tiny_model):
    store, answer_room = open_store(), 40
    config = RunConfig(
        model=tiny_model,
        device="cpu",
        requests=[{"messages": CHAT}],
        max_length=len(ids_of(NEWER)) + answer_room,
        max_tokens=60,
        ignore_eos=True,
        clip=True,
    )
    report = run(config)
    (row,), (request,) = store.reader(report.id).requests(), report.requests
    given = [{"role": m.role, "content": m.given} for m in given_messages(row) if m.given]
    assert ids_of(given) == row.prompt_token_ids and given == NEWER
    assert ["".join(m[1:]) for m in given_messages(row)] == [m["content"] for m in CHAT]
    assert request.clipping.endswith("The model was not given the 2 oldest messages.")
    assert (len(request.token_ids), request.length_limit) == (answer_room, "max_length")
    assert preview(config, None, on_gpu=False).fit.cut_short_at == (answer_room, answer_room)
    repeat = run(repeatable_config(store, store.run(report.id)))
    assert store.reader(repeat.id).requests() == [row]
    assert run_report(store, repeat.id).requests[0].token_ids == request.token_ids


@pytest.mark.parametrize(
    ("facts", "parts", "ending"),
    [
        ({}, ("", "abcdef", ""), "does not say how much of this text the model was given."),
        (
            {"length_limit": "cache"},
            ("", "abcdef", ""),
            "2 tokens of prompt, and up to 3 of answer.",
        ),
        ({"cut": {"kept": [[4, 6]]}}, ("abcd", "ef", ""), "the first 4 characters of the prompt."),
        ({"cut": {"kept": [[0, 5]]}}, ("", "abcde", "f"), "the last 1 character of the prompt."),
    ],
)
def test_a_cut_is_described_only_as_far_as_it_was_recorded(facts, parts, ending):
    row = RequestRow(0, None, "abcdef", [1, 2], {"clipped": True, "max_tokens": 3} | facts)
    assert given_messages(row) == [("prompt", *parts)]
    assert clipping_sentence(row).endswith(ending)
