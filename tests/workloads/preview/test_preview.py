import json

import pytest

from stepscope.config import RunConfig
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.errors import InputError
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import open_checkpoint
from stepscope.models.shapes import SHAPES
from stepscope.models.vision.image_files import read_image_file
from stepscope.worker.executor import read_workload
from stepscope.workloads.preview.preview import preview
from stepscope.workloads.preview.wording import (
    amounts,
    cache_line,
    smallest_split_line,
    too_long_line,
)
from stepscope.workloads.sources.uploads import store_upload
from tiny_models import save_tiny_model
from tiny_vision import FAMILIES, save_picture, save_vision_model

GIB = 2**30
LLAMA = {"model": "llama-3.2-1b", "random_weights": True}


def previewed(free_bytes=8 * GIB, on_gpu=False, **settings):
    return preview(RunConfig.parse(settings), free_bytes, on_gpu)


def assert_counts_as_a_run(folder):
    checkpoint = open_checkpoint(RunConfig(model=folder, prompts="any"))
    for settings in ({"workload": "shared-prefix"}, {"prompts": "ż🦊 List:\n\n1234", "raw": True}):
        config = RunConfig(model=folder, **settings)
        sizes = read_workload(config, checkpoint).sizes
        result = preview(config, None, on_gpu=False)
        assert result.exact and result.prompt_tokens == [size.prompt_tokens for size in sizes]


def test_counts_equal_a_run_s(tiny_model):
    assert_counts_as_a_run(tiny_model)


@pytest.mark.hub
def test_counts_equal_a_run_s_for_the_first_run_model():
    assert_counts_as_a_run(hub.fetch_description(FIRST_RUN_MODEL))


def test_it_says_how_a_file_was_read(tmp_path):
    table = "arrived_at;num_prefill_tokens;num_decode_tokens;région\n0;9;2;été\n1,5;9;2;été\n"
    (tmp_path / "a.csv").write_text(table, "utf-16")
    result = previewed(workload=tmp_path / "a.csv", **LLAMA)
    taken = (result.format, result.encoding, result.layout, result.time_unit, result.duration_s)
    assert taken == ("CSV", "UTF-16", "Vidur trace", "seconds", 1.5)
    assert result.notes[:2] == [
        "Read as CSV in UTF-16, with seconds for times.",
        "These columns are not used: 'région'.",
    ]


def test_a_model_that_is_not_downloaded_gets_an_estimate():
    result = previewed(model="nobody/not-here", prompts="x" * 400, raw=True)
    assert (result.prompt_tokens, result.exact, result.fit) == ([100], False, None)
    assert "estimated" in result.notes[-1]


def test_a_model_of_which_only_the_config_was_downloaded_gets_an_estimate(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["attention-mini"]))
    monkeypatch.setattr(hub, "local_folder", lambda model: tmp_path)
    result = previewed(model="nobody/half-here", prompts="x" * 400, raw=True)
    assert (result.prompt_tokens, result.exact, result.fit.fits) == ([100], False, True)


def test_text_for_a_folder_without_a_tokenizer_is_refused_as_in_a_run(tmp_path):
    with pytest.raises(InputError, match="no tokenizer"):
        previewed(model=save_tiny_model(tmp_path, tokenizer=False), prompts="Hi")


def test_capacity_is_given_in_bytes_beside_the_weights():
    fit = previewed(**LLAMA, on_gpu=True, prompts="Hi", kv_tokens=1024).fit
    assert (fit.kv_bytes, fit.weight_bytes, fit.fits) == (32 * 2**20, 2 * 1_235_814_400, True)


def test_weights_that_do_not_fit_are_a_problem_and_no_error():
    fit = previewed(**LLAMA, free_bytes=GIB, prompts="Hi").fit
    assert not fit.fits and "smaller model" in fit.problem


@pytest.mark.parametrize(("clip", "fate"), [(False, "rejected"), (True, "clipped")])
def test_requests_that_will_not_fit_are_counted(clip, fate):
    specs = [{"prompt_length": n, "output_length": 4, "arrival_s": n} for n in (60, 61, 900)]
    result = previewed(**LLAMA, requests=specs, kv_tokens=64, clip=clip, time_scale=0.1)
    assert (result.duration_s, result.first[1]) == (90, (1, pytest.approx(6.1), 61, 4, None))
    assert too_long_line(result).startswith(f"2 of 3 requests will be {fate}")


@pytest.mark.parametrize(
    ("model", "parameters", "kv_token_bytes", "smallest"),
    [
        ("llama-3.1-70b", 70_553_706_496, 320 * 2**10, "2 GPUs (tp 2)"),
        ("llama-3.1-405b", 405_853_388_800, 504 * 2**10, "12 GPUs (tp 4, pp 3)"),
    ],
)
def test_a_large_model_is_predicted_by_the_gpu(model, parameters, kv_token_bytes, smallest):
    large = {"model": model, "random_weights": True, "prompts": "Hi", "kv_tokens": 4096}
    alone = previewed(79 * GIB, True, **large).fit
    (advice,) = alone.smallest_splits
    assert (alone.fits, alone.weight_bytes) == (False, 2 * parameters)
    assert smallest in smallest_split_line(advice)

    sizes = {"tp": advice.split.tp, "pp": advice.split.pp}
    fit, ranks = previewed(79 * GIB, True, **large, **sizes).fit, advice.split.ranks
    assert fit.fits and fit.split == advice.split
    assert fit.split.rank_kv_bytes == 4096 * kv_token_bytes // ranks
    assert 1 <= fit.split.rank_weight_bytes / (2 * parameters / ranks) < 1.03
    assert "GPU(s)" in preview(RunConfig(**large, **sizes), 79 * GIB, True, gpus=1).fit.problem


def test_ranks_on_a_cpu_share_its_memory_and_common_gpus_are_suggested():
    fit = previewed(4 * GIB, **LLAMA, prompts="Hi", tp=2).fit
    assert (
        not fit.fits and previewed(4 * GIB, **LLAMA, prompts="Hi", tp=2, device="torchrun").fit.fits
    )
    assert (
        smallest_split_line(fit.smallest_splits[0])
        == "With 24 GiB free on a GPU: one GPU is enough."
    )


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"tp": 3}, "Sizes that work: 1, 2, 4, 8"),
        ({"model": "recurrent-mini", "pp": 2}, "recurrent state"),
        ({"image": __file__}, "takes no images"),
    ],
)
def test_what_the_model_rules_out_is_refused(settings, refusal):
    with pytest.raises(InputError, match=refusal):
        previewed(**LLAMA | settings, prompts="Hi")


def test_recurrent_state_is_shown_and_an_absent_kv_cache_is_not():
    asked = {"random_weights": True, "prompts": ["A", "B"]}
    recurrent, hybrid = (previewed(model=f"{m}-mini", **asked).fit for m in ("recurrent", "hybrid"))
    assert list(amounts(recurrent)) == ["Recurrent state", "Weights"]
    assert list(amounts(hybrid)) == ["KV cache", "Recurrent state", "Weights"]
    assert recurrent.state_bytes == 2 * recurrent.plan.state_bytes_per_slot > 0
    assert "no KV cache" in cache_line(recurrent) and "cache holds" not in cache_line(recurrent)


@pytest.mark.parametrize("family", FAMILIES)
def test_images_are_checked_and_counted_much_as_transformers_does(tmp_path, family):
    model = save_vision_model(tmp_path / "model", family)
    vision, text_tokens = open_checkpoint(RunConfig(model=model, prompts="Hi")).vision, set()
    plain = previewed(model=model, prompts="Hi")
    assert plain.exact and plain.prompt_tokens == [len("_[user]Hi[assistant]")]
    for size in (112, 56), (90, 300), (1500, 1000):
        image = save_picture(tmp_path / "image.bmp", *size)
        result = previewed(model=model, prompts="Hi", image=image)
        tokens = result.fit.image_tokens
        assert tokens == pytest.approx(
            vision.read(read_image_file(str(image))).tokens, rel=0.05, abs=6
        )
        text_tokens.add(result.prompt_tokens[0] - tokens)
        assert len(text_tokens) == 1 and min(text_tokens) > 0 and not result.exact
        assert result.fit.plan.capacity_tokens > tokens and f"{tokens:,}" in cache_line(result.fit)
    with pytest.raises(InputError, match="is not an image"):
        previewed(model=model, prompts="Hi", image=__file__)


def test_later_turns_are_mentioned_until_they_are_sent():
    chats = {**LLAMA, "requests": [{"prompt": "A", "later_turns": ["B"]}], "max_tokens": 10}
    assert "Raise turns" in previewed(**chats).notes[0]
    assert previewed(**chats, turns=2).prompt_tokens == [1, len("A\n\nB") + 10]


def test_an_upload_stays_in_the_data_folder_and_is_never_overwritten(tmp_path):
    one, again, other = (store_upload(tmp_path, "../my list.csv", c) for c in (b"a", b"a", b"b"))
    assert one == again and (one.read_bytes(), other.read_bytes()) == (b"a", b"b")
    assert one.parent.parent == tmp_path / "workloads" and one.suffix == ".csv"
