import pytest

from engine_runs import run_engine
from stepscope.errors import InputError
from stepscope.models.text.tokenizer import ModelTokenizer
from tiny_models import BOS, byte_tokenizer
from workload_files import lines
from workload_helpers import arrivals_of, requests_of, shared_length

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def tokenizer(tiny_model):
    return ModelTokenizer(tiny_model)


def test_a_chat_has_one_bos_and_equals_transformers(tokenizer):
    (request,) = requests_of(prompts="Hi", system="Be brief.", tokenizer=tokenizer)
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    expected = byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert request.prompt_token_ids == expected
    assert request.prompt_token_ids.count(BOS) == 1
    assert (request.prompt, request.messages) == ("Hi", chat)


@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi"])
def test_a_raw_prompt_has_one_bos_and_no_template(tokenizer, prompt):
    (request,) = requests_of(prompts=prompt, raw=True, tokenizer=tokenizer)
    assert (byte_tokenizer().decode(request.prompt_token_ids), request.messages) == ("<s>Hi", None)


def test_a_chat_keeps_its_own_system_message():
    chat = [{"role": "system", "content": "Mine"}, *CHAT]
    assert requests_of(requests=[{"messages": chat}], system="The run's")[0].messages == chat


def test_without_a_template_prompts_run_raw_and_chats_are_refused(tokenizer):
    tokenizer.chat_template = None
    assert requests_of(prompts="Hi", tokenizer=tokenizer)[0].messages is None
    for settings in ({"requests": [{"messages": CHAT}]}, {"prompts": "Hi", "system": "S"}):
        with pytest.raises(InputError, match="no chat template"):
            requests_of(tokenizer=tokenizer, **settings)


def test_a_template_that_refuses_is_quoted(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(InputError, match="Roles must alternate"):
        requests_of(prompts="Hi", tokenizer=tokenizer)


def test_without_a_tokenizer_only_random_weights_take_text():
    specs = [{"prompt_token_ids": [5, 6]}, {"prompt_length": 3}]
    assert [len(r.prompt_token_ids) for r in requests_of(requests=specs, tokenizer=None)] == [2, 3]
    with pytest.raises(InputError, match="no tokenizer"):
        requests_of(prompts="ż", tokenizer=None)
    (request,) = requests_of(prompts="ż", tokenizer=None, random_weights=True)
    assert request.prompt_token_ids == [0xC5, 0xBC]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt_token_ids": [1, 258]}', "Token id 258 .* 0 to 257"),
        (r'{"prompt": "half \ud83e"}', ".*half a character"),
    ],
)
def test_what_the_model_cannot_read_is_named_by_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Hi"}\n' + line)
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {message}"):
        requests_of(workload=tmp_path / "a.jsonl")


def test_a_run_warns_of_what_it_leaves_out(tiny_model, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,act\nHi,Poet")
    run_engine(tiny_model, workload=tmp_path / "a.csv", max_tokens=1)
    assert caplog.messages == ["a.csv: These columns are not used: 'act'."]


def test_whose_output_settings_win():
    specs = [
        {"prompt": "a"},
        {"prompt": "a", "output": {"max_tokens": 50, "seed": 1}},
        {"prompt": "a", "output_length": 50},
        {"prompt": "a", "recorded_answer": "four"},
    ]
    settings = [r.settings for r in requests_of(requests=specs, max_tokens=9, seed=7)]
    assert [(s.max_tokens, s.seed, s.ignore_eos) for s in settings] == [
        (9, 7, False),
        (50, 1, False),
        (9, 7, True),
        (4, 7, True),
    ]


def test_a_request_that_can_never_fit_is_rejected_with_both_numbers():
    arrivals = arrivals_of(capacity=64, prompts=["x" * 65, "x" * 5])
    long, short = arrivals.due(0)
    assert "65 tokens, but the cache holds 64 tokens" in long.error and "clip" in long.error
    assert (short.error, short.settings.max_tokens, arrivals.all_rejected) == (None, 59, None)


@pytest.mark.parametrize(
    ("length", "settings", "message"),
    [
        (60, {"max_tokens": 4}, None),
        (60, {"max_tokens": 5}, "come to 65, but the cache holds 64"),
        (64, {}, "at least one more"),
        (64, {"prefill_only": True, "max_tokens": 9}, None),
        (65, {"prefill_only": True}, "has 65 tokens"),
    ],
)
def test_the_edge_of_fitting(length, settings, message):
    refusal = arrivals_of(capacity=64, prompts="x" * length, **settings).all_rejected
    assert refusal is None if message is None else message in refusal


@pytest.mark.parametrize(
    ("asked", "clipped"),
    [((10, 500), (10, 54)), ((500, 5), (59, 5)), ((500, 500), (48, 16)), ((60, 4), (60, 4))],
)
def test_clipping_fills_the_cache(asked, clipped):
    spec = {"prompt_length": asked[0], "output_length": asked[1]}
    (request,) = requests_of(capacity=64, requests=[spec], clip=True)
    assert (len(request.prompt_token_ids), request.settings.max_tokens) == clipped


def test_a_clipped_chat_keeps_its_start_and_still_asks_for_an_answer(tokenizer):
    prompt = "abcdefghij" * 9
    (request,) = requests_of(
        capacity=40, prompts=prompt, max_tokens=8, clip=True, tokenizer=tokenizer
    )
    assert (
        byte_tokenizer().decode(request.prompt_token_ids) == "<s>[user]abcdefghijabc</s>[assistant]"
    )


@pytest.mark.parametrize("capacity", [4096, 800])
def test_lengths_share_exactly_the_prefixes_in_the_trace(capacity):
    traced = [(1300, [0, 1, 2]), (1100, [0, 1, 3]), (600, [0, 4]), (700, [5, 1]), (90, [0])]
    specs = [{"prompt_length": n, "prefix_ids": ids, "output_length": 1} for n, ids in traced]
    first, *others = requests_of(capacity=capacity, requests=specs, clip=True)
    assert [shared_length(first, other) for other in others] == [
        min(1024, capacity - 1),
        512,
        0,
        90,
    ]


def test_a_bailian_trace_shares_prefixes_in_blocks_of_16(tmp_path):
    long = list(range(40))
    hashes = [long, [*long[:35], 90, 91], [0, 1, 77], [*long[:35], 90, 92], [5, 1], long]
    line = {"chat_id": 1, "timestamp": 0, "output_length": 1}
    records = (line | {"input_length": 16 * len(ids) - 3, "hash_ids": ids} for ids in hashes)
    (tmp_path / "a.jsonl").write_text(lines(*records))
    first, *others = requests_of(workload=tmp_path / "a.jsonl")
    assert [shared_length(first, other) for other in others] == [560, 32, 560, 0, 637]
    assert shared_length(others[0], others[2]) == 576


def test_unrelated_lengths_share_not_even_a_first_token():
    requests = requests_of(workload="synthetic:requests=258,input=4,output=1")
    assert sorted(request.prompt_token_ids[0] for request in requests) == list(range(258))


def test_synthetic_lengths_are_seeded_and_within_their_bounds():
    workload = "synthetic:requests=60,input=3-5,output=7"
    requests = requests_of(workload=workload)
    assert {len(request.prompt_token_ids) for request in requests} == {3, 4, 5}
    assert {(r.settings.max_tokens, r.settings.ignore_eos) for r in requests} == {(7, True)}
    assert requests_of(workload=workload, limit=5) == requests[:5]
    assert (
        requests_of(workload=workload, seed=1)[0].prompt_token_ids != requests[0].prompt_token_ids
    )


@pytest.mark.parametrize("spelling", ["input=9-2", "input=0", "output=few", "n=3", "requests=1e9"])
def test_faulty_synthetic_lengths(spelling):
    with pytest.raises(InputError, match=r"^synthetic: "):
        requests_of(workload=f"synthetic:{spelling}")
