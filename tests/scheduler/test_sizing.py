from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from stepscope.config import RunConfig
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.config.requests.output import OutputSettings
from stepscope.errors import InputError
from stepscope.models.families import describe
from stepscope.models.loading import hub
from stepscope.models.loading.configs import find_model_config, read_config
from stepscope.models.shapes import SHAPES
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sequence import Sequence
from stepscope.scheduler.sizing import RequestSize, plan_cache
from tiny_models import TINY

GIB = 2**30
LLAMA_1B = describe(SHAPES["llama-3.2-1b"])
SIZES = [RequestSize(100, 20), RequestSize(10, 7), RequestSize(30, 2)]


def plan(sizes=SIZES, free=40 * GIB, **settings):
    return plan_cache(RunConfig.parse({"prompts": "x", **settings}), LLAMA_1B, sizes, free, True)


@pytest.mark.parametrize(
    "config",
    [
        *SHAPES.values(),
        {"model_type": "qwen2", **TINY},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, **TINY},
    ],
)
def test_predicted_weights_are_transformers_parameters(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config)))
    buffers = (each for name, each in model.state_dict().items() if name.endswith("layer_scalar"))
    elements = model.num_parameters() + sum(each.numel() for each in buffers)
    assert describe(config).weight_bytes("float32") == 4 * elements


@pytest.mark.parametrize("config", SHAPES.values(), ids=SHAPES)
def test_a_familys_defaults_are_transformers(config):
    assert describe(config) == describe(AutoConfig.for_model(**deepcopy(config)).to_dict())


@pytest.mark.hub
def test_the_first_run_shape_is_the_published_one():
    published = read_config(hub.fetch_description(FIRST_RUN_MODEL))
    assert find_model_config(RunConfig(prompts="x"), download=False) == describe(published)


def test_capacity_in_bytes_and_in_tokens_agree():
    assert plan(kv_tokens=1024).kv_bytes == 32 * 2**20
    assert plan(kv_memory="32MiB").capacity_tokens == 1024


def test_the_default_capacity_fits_the_workload():
    assert (plan().capacity_tokens, plan().max_length) == (128 + 32 + 32, 120)
    assert plan(max_batch=1).capacity_tokens == 128
    assert (plan(cache="static").blocks, plan(cache="static").block_size) == (3, 120)


def test_the_default_capacity_fits_the_memory():
    crowded = plan([RequestSize(4000, 96)] * 256, free=4 * GIB)
    assert 2 * GIB < crowded.kv_bytes < 3.5 * GIB


def test_static_slots_are_capacity_over_max_length():
    assert plan(cache="static", kv_tokens=1000, max_length=300).blocks == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_memory": "80GiB"}, "takes 80 GiB, and only 39"),
        ({"kv_memory": "1KiB"}, "holds no token"),
        ({"kv_tokens": 8}, "holds no block of 16"),
        ({"block_size": 10**9}, "lower block_size"),
        ({"max_length": 200_000}, "the model's limit is 131,072"),
        ({"cache": "static", "kv_tokens": 64, "max_length": 65}, "the cache holds 64"),
        ({"free": -GIB}, "The model does not fit"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(settings, message):
    with pytest.raises(InputError, match=message):
        plan(**settings)


def test_a_tower_gets_room_for_its_largest_image_before_the_cache_does():
    tower = {"hidden_size": 1280, "depth": 32}
    shape = describe({"model_type": "qwen2_5_vl", "vision_config": tower})
    config = RunConfig(prompts="x")

    def cache_bytes(free, *images):
        sizes = [RequestSize(2000, 48, images)] * 256
        return plan_cache(config, shape, sizes, free, on_gpu=True).kv_bytes

    # 60,000 patches, each with the three projections of an MLP of 3,420 beside its own 1,280.
    held = 60_000 * (3 * 3420 + 1280) * 2
    assert held < cache_bytes(40 * GIB) - cache_bytes(40 * GIB, 100, 15_000) < 3 * held
    with pytest.raises(InputError, match="does not fit"):
        cache_bytes(3 * GIB, 15_000)


def test_a_request_that_will_be_rejected_does_not_lengthen_the_slots():
    sizes = [RequestSize(10, 6), RequestSize(9000, 6)]
    assert plan(sizes, cache="static", kv_tokens=256).blocks == 16
    assert plan(sizes, cache="static", kv_tokens=256, clip=True).blocks == 1


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "gemma-3-4b", "llama-3.2-1b"])
@pytest.mark.parametrize(
    ("count", "prompt"), [(3, 1300), (8, 1000), (32, 512), (5, 9000), (64, 140)]
)
def test_nobody_waits_for_blocks_of_a_default_cache_with_memory_to_spare(shape, count, prompt):
    config, sizes = RunConfig(prompts="x"), [RequestSize(prompt, 40)] * count
    scheduler = Scheduler(
        config, plan_cache(config, describe(SHAPES[shape]), sizes, 99 * GIB, True)
    )
    for index in range(count):
        scheduler.add(Sequence(index, [0] * prompt, OutputSettings(max_tokens=40)))
    while scheduler.has_work():
        assert scheduler.schedule(0.0).wait_reason != "no_blocks"
