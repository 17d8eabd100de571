import json
import math
import os
import shutil
from functools import cache, partial

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from transformers import AutoTokenizer, Idefics3Processor, LlavaProcessor

from edited_models import edit_config
from engine_runs import (
    CIRCUMSTANCES,
    EXECUTOR,
    GENERATING,
    assert_circumstance_arose,
    assert_follows_transformers,
    assert_scores_like_transformers,
    run_engine,
)
from stepscope.config import RunConfig
from stepscope.engine.devices import Device
from stepscope.errors import InputError
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import open_checkpoint
from stepscope.models.sharding import UNSHARDED
from stepscope.models.vision import image_files
from stepscope.models.vision.image_files import open_image, read_image_file
from stepscope.scheduler.sizing import FIXED_WORKSPACE_BYTES
from stepscope.worker.executor import read_workload
from tiny_models import TINY, save_tiny_model
from tiny_vision import (
    CLIP,
    FAMILIES,
    IMAGE,
    image_part,
    save_picture,
    save_vision_model,
    seen_logits,
)

pytestmark = pytest.mark.slow

PROMPTS = ["What is this?", "Hm", "Tell them apart."]


def opened(path):
    return open_image(read_image_file(str(path)))


def edit_image_processor(model, **changes):
    path = model / "preprocessor_config.json"
    settings = json.loads(path.read_text()) | changes
    path.unlink()  # it may be a link into the hub's cache
    path.write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    return [save_picture(folder / "wide.png", 112, 56), save_picture(folder / "tall.png", 56, 84)]


@pytest.mark.parametrize("circumstance", CIRCUMSTANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_generation(saved, pictures, family, circumstance):
    model, settings = saved(family), GENERATING | CIRCUMSTANCES[circumstance]
    if "kv_tokens" in settings:  # room for the prompts, and not for all that follows them
        prompts = run_engine(model, PROMPTS, image=pictures, prefill_only=True).requests.values()
        lengths = [len(request.prompt_token_ids) + 4 for request in prompts]
        settings["kv_tokens"] = sum(lengths) + (max(lengths) + 8) * (circumstance == "paused")
    facts = run_engine(model, PROMPTS, image=pictures, **settings)
    assert_circumstance_arose(circumstance, facts)
    assert_follows_transformers(model, facts, partial(seen_logits, pictures))

    encoded = [image for record in facts.records for image in record.images]
    assert [image.name for image in encoded] == ["wide.png", "tall.png"]
    prompt = facts.requests[0].prompt_token_ids
    text = len(f"_[user]||{PROMPTS[0]}[assistant]")
    assert sum(image.tokens for image in encoded) == len(prompt) - text
    for record in facts.records:
        assert sum(image.encoder_ms for image in record.images) < record.row.device_ms
    assert all(image.encoder_ms > 0 for image in encoded)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shown", [0, 1])
def test_every_logit_of_a_raw_prompt(saved, pictures, family, shown):
    prompts, given = ["Look", "here: <image>"][: 1 + shown], pictures[:shown]
    facts = run_engine(saved(family), prompts, image=given, raw=True, prefill_only=True)
    assert_scores_like_transformers(saved(family), facts, partial(seen_logits, given))


def test_a_flat_config_as_qwen_publishes_it(tmp_path, pictures):
    path = save_vision_model(tmp_path, "qwen2_5_vl") / "config.json"
    nested = json.loads(path.read_text())
    flat = nested.pop("text_config") | nested
    rope = flat.pop("rope_parameters")
    flat["rope_theta"] = rope["rope_theta"]
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps(flat))
    facts = run_engine(tmp_path, PROMPTS[:1], image=pictures, prefill_only=True)
    assert_scores_like_transformers(tmp_path, facts, partial(seen_logits, pictures))


def test_a_config_that_leaves_its_sizes_to_the_defaults_as_llava_1_5_does(tmp_path):
    save_vision_model(tmp_path, "llava")
    edit_config(tmp_path, text_config={"model_type": "llama", "vocab_size": 32064})
    model_config = open_checkpoint(RunConfig(prompts="x", model=tmp_path)).model_config
    assert [spec.cache(UNSHARDED).elements for spec in model_config.attention()] == [8192] * 32


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3"])
def test_drafts_keep_the_shifted_positions(saved, pictures, family):
    model = saved(family)
    facts = run_engine(model, PROMPTS, image=pictures, speculate="lookahead", **GENERATING)
    assert any(step.drafted_tokens for step in facts.steps)
    assert_follows_transformers(model, facts, partial(seen_logits, pictures))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3"])
def test_only_the_same_image_shares_a_prefix(saved, tmp_path, family):
    model, warm = saved(family), {"prefix_cache": True, "warm_prefix": True, "block_size": 4}

    def reused_tokens(seed):
        picture = save_picture(tmp_path / "same-name.png", 112, 112, seed)
        facts = run_engine(model, PROMPTS[:1], image=picture, **warm, **GENERATING)
        assert_follows_transformers(model, facts, partial(seen_logits, [picture]))
        return next(event.tokens for event in facts.events if event.kind == "admitted")

    reused_tokens(seed=1)
    assert reused_tokens(seed=1) > 7 + 16
    assert reused_tokens(seed=2) == 4  # of the 7 tokens before the image


def test_a_chat_keeps_its_text_and_its_image_through_turns(saved, pictures):
    request = {"prompt": "one", "later_turns": ["two"]}
    facts = run_engine(saved("llava"), requests=[request], turns=2, image=pictures[0], max_tokens=2)
    first, second = (facts.requests[turn].prompt_token_ids for turn in (0, 1))
    assert len(first) == len("_[user]|one[assistant]") + 9
    assert second[: len(first)] == first and second.count(IMAGE) == 9


def test_a_chat_has_the_tokens_that_transformers_processor_gives(saved, pictures):
    model = saved("llava")
    tokenizer = AutoTokenizer.from_pretrained(model)
    counting = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = LlavaProcessor(
        FAMILIES["llava"][1], tokenizer, 8, chat_template=tokenizer.chat_template, **counting
    )
    facts = run_engine(model, ["Hm"], image=pictures[0], max_tokens=1)
    assert facts.requests[0].prompt_token_ids == chat_tokens(processor, pictures[:1], "Hm")


def chat_tokens(processor, pictures, text):
    parts = [{"type": "image", "image": Image.open(picture)} for picture in pictures]
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    (tokens,) = processor.apply_chat_template(chat, tokenize=True, add_generation_prompt=True)
    return list(tokens)


def tiling_processor(model, tile_tokens):
    images = type(FAMILIES["idefics3"][1]).from_pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    return Idefics3Processor(images, tokenizer, tile_tokens, tokenizer.chat_template)


@pytest.mark.parametrize("splitting", [True, False])
def test_tiles_are_labelled_as_transformers_processor_does(tmp_path, pictures, splitting):
    model = save_vision_model(tmp_path, "idefics3")
    edit_image_processor(model, do_image_splitting=splitting)
    facts = run_engine(model, ["Hm"], image=pictures, max_tokens=1)
    expected = chat_tokens(tiling_processor(model, 4), pictures, "Hm")
    assert facts.requests[0].prompt_token_ids == expected


@pytest.mark.hub
def test_the_real_smolvlm_gives_transformers_answer(tmp_path):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What color is the circle?"
    folder, picture = hub.fetch_description(name), tmp_path / "circle.png"
    drawing = Image.new("RGB", (200, 100), "white")
    ImageDraw.Draw(drawing).ellipse((60, 10, 140, 90), "red")
    drawing.save(picture)
    config = RunConfig(model=name, prompts=question, image=picture)
    (turn,) = read_workload(config, open_checkpoint(config)).turns
    assert turn.prompt.token_ids == chat_tokens(tiling_processor(folder, 64), [picture], question)

    # Its nine full-size tiles take a CPU half a minute, so the weights see three smaller ones.
    hub.fetch_weights(name, folder, lambda _: None)
    model = shutil.copytree(folder, tmp_path / "model", copy_function=os.symlink)
    edit_image_processor(model, size={"longest_edge": 512}, max_image_size={"longest_edge": 256})
    facts = run_engine(model, [question], image=picture, max_tokens=8, logprobs=5)
    assert_follows_transformers(model, facts, partial(seen_logits, [picture]))
    assert "red" in facts.ends[0].text.lower()


def test_raw_images_are_opened_and_closed_as_the_model_expects(saved, pictures):
    facts = run_engine(saved("qwen2_5_vl"), [[9]], image=pictures, max_tokens=1)
    assert facts.requests[0].prompt_token_ids == [1, *[IMAGE] * 8, 2, 1, *[IMAGE] * 6, 2, 9]


@pytest.mark.parametrize("changes", [{"projector_hidden_act": "?"}, {"vision_feature_layer": 9}])
def test_a_bad_tower_is_named(tmp_path, pictures, changes):
    edit_config(save_vision_model(tmp_path, "llava"), **changes)
    with pytest.raises(InputError, match="vision tower"):
        run_engine(tmp_path, ["Hm"], image=pictures)


def test_images_that_the_tower_has_no_memory_for_are_refused(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "memory", lambda _: (0, FIXED_WORKSPACE_BYTES + 2**23))
    run = partial(run_engine, saved("qwen2_5_vl"), ["Hm"], step_tokens=64, max_tokens=1)
    assert run(image=save_picture(tmp_path / "small.png", 56, 56)).outputs
    with pytest.raises(InputError, match="smaller images"):
        run(image=save_picture(tmp_path / "large.png", 840, 840))


def test_a_model_without_a_vision_tower_and_a_miscount_are_refused(saved, tiny_model, pictures):
    with pytest.raises(InputError, match="takes no images"):
        run_engine(tiny_model, ["hello"], image=pictures)
    with pytest.raises(InputError, match="marks 1 place"):
        run_engine(saved("llava"), ["<image> and the other"], image=pictures)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_takes_random_weights(saved, pictures, family):
    facts = run_engine(saved(family), ["Hm"], image=pictures, random_weights=True, max_tokens=1)
    assert len(facts.records[0].images) == 2 and math.isfinite(facts.tokens(0)[0].logprob)


def test_a_wrapper_whose_tower_is_unused_says_so(tmp_path, pictures):
    tower = CLIP | {"model_type": "siglip_vision_model"}
    save_tiny_model(tmp_path, "gemma3", text_config=TINY, vision_config=tower)
    with pytest.raises(InputError, match=r"Stepscope runs .* \(gemma3\) on text only"):
        run_engine(tmp_path, ["Hm"], image=pictures)


@pytest.mark.parametrize(
    ("remove", "cause"),
    [
        (lambda model: (model / "preprocessor_config.json").unlink(), "no preprocessor_config"),
        (partial(edit_config, vision_config=None), "takes no images"),
    ],
)
def test_qwen3_vl_runs_on_text_without_what_images_need(saved, tmp_path, pictures, remove, cause):
    remove(save_vision_model(tmp_path, "qwen3_vl"))
    facts = run_engine(tmp_path, [[5, 6, 7]], prefill_only=True)
    assert_scores_like_transformers(saved("qwen3_vl"), facts)
    with pytest.raises(InputError, match=cause):
        run_engine(tmp_path, ["Hm"], image=pictures)


@pytest.mark.parametrize(
    ("rope", "cause"),
    [({"mrope_section": [4, 4]}, "mrope_section"), ({"rope_type": "dynamic"}, "rope_type")],
)
def test_what_interleaved_mrope_cannot_do_is_refused(tmp_path, rope, cause):
    rope = {"rope_type": "default", "rope_theta": 100, "factor": 2.0} | rope
    with pytest.raises(InputError, match=f"sets {cause}"):
        run_engine(save_vision_model(tmp_path, "qwen3_vl", rope_parameters=rope), ["Hm"])


def test_a_sharded_run_has_no_images_and_no_tower(saved, pictures):
    model = saved("qwen3_vl_moe")
    with pytest.raises(InputError, match="images cannot be sharded"):
        run_engine(model, ["Hm"], image=pictures, ep=2)
    whole = run_engine(model, ["Hm"], max_tokens=1).setup.weight_bytes
    tensors = load_file(model / "model.safetensors")
    assert whole == sum(tensor.nbytes for tensor in tensors.values())
    try:
        facts = run_engine(model, PROMPTS, pp=3, **GENERATING)
    finally:
        EXECUTOR.unload()
    assert_follows_transformers(model, facts)
    tower = sum(tensor.nbytes for name, tensor in tensors.items() if "visual" in name)
    assert facts.setup.weight_bytes == whole - tower


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "gif"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    path = save_picture(tmp_path / f"cut.{suffix}", 64, 64)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=f"cut.{suffix}"):
        opened(path)


def test_what_is_no_image_or_too_large_is_refused(tmp_path, monkeypatch):
    (tmp_path / "text.png").write_text("hello")
    Image.new("1", (9000, 8000)).save(tmp_path / "huge.png")
    Image.new("1", (30_000, 2)).save(tmp_path / "thin.png")
    causes = {"text.png": "not an image", "huge.png": "too large", "none.png": "No such file"}
    causes["thin.png"] = "as long as wide"
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            opened(tmp_path / name)
    monkeypatch.setattr(image_files, "MAX_IMAGE_BYTES", 4)
    with pytest.raises(InputError, match="too large"):
        opened(tmp_path / "text.png")


def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "phone.jpg", exif=turned)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((2, 2), 257 * 100, np.uint16)).save(tmp_path / "deep.png")
    Image.fromarray(np.full((2, 2), 257 * 100, ">u2")).save(tmp_path / "deep.tiff")
    assert opened(tmp_path / "deep.tiff").getpixel((0, 0)) == (100, 100, 100)
    assert opened(tmp_path / "phone.jpg").size == (2, 4)
    assert opened(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert opened(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "gif", "bmp", "tiff"])
def test_spoiled_bytes_give_a_picture_or_a_message(tmp_path, suffix):
    exif, path, random = Image.Exif(), tmp_path / f"photo.{suffix}", np.random.default_rng(0)
    exif.update({0x0112: 6, 0x010F: "A maker", 0x011A: 72.0})
    Image.linear_gradient("L").resize((16, 8)).save(path, exif=exif)
    whole, refusals = np.fromfile(path, np.uint8), []
    for _ in range(100):
        spoiled = whole.copy()
        spoiled[random.integers(min(len(whole), 160), size=2)] = random.integers(256, size=2)
        spoiled.tofile(path)
        try:
            assert opened(path).mode == "RGB"
        except InputError as error:
            refusals.append(str(error))
    assert refusals and all(path.name in refusal for refusal in refusals)


@pytest.mark.parametrize("characters", [500, 400_000], ids=["read whole", "abridged"])
def test_a_chat_with_its_own_image_is_never_clipped(saved, tmp_path, characters):
    parts = [image_part(save_picture(tmp_path / "a.png", 84, 56))]
    parts.append({"type": "text", "text": "a" * characters})
    requests = [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": parts}]}]
    facts = run_engine(
        saved("qwen2_5_vl"), requests=requests, clip=True, max_length=128, max_tokens=2
    )
    assert [facts.ends[index].finish_reason for index in (0, 1)] == ["length", "rejected"]
    assert facts.ends[1].error.endswith("Shorten the prompt, or allow more tokens.")
