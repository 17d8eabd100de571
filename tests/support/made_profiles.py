"""Profiles whose step times can be worked out by hand."""

import stepscope
from stepscope import RunConfig
from stepscope.config.groups import ModelSettings
from stepscope.models.families import describe
from stepscope.models.shapes import SHAPES
from stepscope.simulation.profile import Calibration, Costs, Profile
from stepscope.simulation.work import ModelWork, StepWork

LLAMA, MOE = "llama-3.1-8b", "qwen3-30b-a3b"


def work_of(shape, dtype="bfloat16", quantize=None):
    model = describe(SHAPES[shape]).quantized(ModelSettings(quantize=quantize))
    return ModelWork.of(model, dtype, None)


def made_profile(curve=None, *, is_gpu=True, gib=80, throttling=0, **terms):
    """By default every step takes 10 ms. `curve` gives the ms by tokens."""
    curve = curve or {1: 10, 4096: 10}
    terms = dict.fromkeys(StepWork._fields[1:], 0) | terms
    calibration = Calibration(
        name=LLAMA,
        model=work_of(LLAMA, "bfloat16" if is_gpu else "float32"),
        random_weights=True,
        costs=Costs(
            tokens=list(curve), curve=list(curve.values()), terms=terms, throttling=throttling
        ),
        max_batch=256,
        max_length=4096,
        error=0.02,
    )
    return Profile(
        device_name="Made-up GPU" if is_gpu else "Made-up CPU",
        is_gpu=is_gpu,
        memory_bytes=gib << 30,
        overhead_bytes=1 << 30,
        bandwidth_bytes_per_s=3e12,
        calibrations=[calibration],
    )


def save_profile(folder, *curve, **options):
    (path := folder / "profile.json").write_text(made_profile(*curve, **options).model_dump_json())
    return str(path)


def simulated(profile, *requests, **settings):
    """Each request is a prompt's length, an answer's, and its arrival."""
    keys = "prompt_length", "output_length", "arrival_s"
    settings["requests"] = [dict(zip(keys, each, strict=True)) for each in requests]
    return stepscope.run(RunConfig.parse({"model": LLAMA, "simulate": profile} | settings))
