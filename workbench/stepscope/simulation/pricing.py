"""The time of a model's step on a profile's device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from operator import mul
from statistics import fmean

import numpy as np

from stepscope.errors import InputError
from stepscope.formatting import format_percent
from stepscope.models.model_config import ELEMENT_BYTES
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.simulation.links import Links
from stepscope.simulation.profile import Calibration, Profile
from stepscope.simulation.throttling import RecentLoad
from stepscope.simulation.work import ModelWork, StepWork, step_work

MIN_STEP_MS = 0.001  # so that the clock moves, whatever a profile holds
MARGIN = 1.25
"""A size counts as measured up to so many times the largest that was."""
MEMORY_BOUND_TOKENS = {None: 64, 8: 32, 4: 8}
"""By the weights' bits: up to this size, a GPU's step grows by latency and not by FLOPs."""
TYPICAL_STEPS = (
    *(([1024] * batch, [1] * batch) for batch in (1, 16, 128)),
    *(([0], [tokens]) for tokens in (256, 2048)),
)
"""The starts and lengths of their spans."""


class Prices:
    """A model that was not calibrated takes the nearest one's costs, scaled by bytes and FLOPs."""

    def __init__(
        self, profile: Profile, model: ModelWork, cache_plan: CachePlan, links: Links | None = None
    ) -> None:
        """With `links`, the model is sharded, and `model` is one rank's work."""
        self._profile, self._model, self._plan, self._links = profile, model, cache_plan, links
        if links and not profile.is_gpu:
            raise InputError(
                "A CPU's ranks share its cores, which no profile measures. Drop tp, pp and ep, or "
                "simulate a GPU."
            )
        self.calibration = _nearest(profile, model)
        known, terms = self.calibration.model, self.calibration.costs.terms
        self._bytes_ratio = model.weight_bytes / known.weight_bytes
        self._layers_ratio = model.layers / known.layers
        ratios = {"has_prefill": self._layers_ratio, "requests": self._bytes_ratio}
        self._terms = [terms[name] * ratios.get(name, 1) for name in StepWork._fields[1:]]
        self._largest = (
            (cache_plan.max_batch, cache_plan.max_step_tokens) if profile.is_gpu else None
        )
        self._curve_ms = cache(self._scaled_curve_ms)
        more_state = model.state_bytes - known.state_bytes
        self._state_ms = max(2000 * more_state / profile.bandwidth_bytes_per_s, 0)

    def step_ms(
        self,
        starts: Sequence[int],
        counts: Sequence[int],
        start_s: float = 0.0,
        load: RecentLoad | None = None,
    ) -> float:
        """The step is added to its device's `load`. Without one, the device was idle."""
        load, work = load or RecentLoad(), step_work(self._model, starts, counts, self._largest)
        price: float = self._curve_ms(work.tokens) + sum(map(mul, work[1:], self._terms))
        price *= 1 + self.calibration.costs.throttling * load.before(start_s)
        if self._links:
            price += self._links.step_ms(sum(counts), len(counts))
        price = max(price + len(counts) * self._state_ms, MIN_STEP_MS)
        load.add(start_s, price, work.tflop(self._model))
        return price

    def describe(self, processes_logits: bool = False) -> dict[str, str | float | None]:
        """For the record: the prices' basis, and the error that was measured for it, if any."""
        known, beyond = self.calibration, list(self._beyond_calibration())
        if processes_logits:
            beyond.append("they leave out what schemas, penalties and biases cost")
        error, trial = None if beyond else known.error, "In calibration they were"
        if known.model != self._model:
            is_other_shape = known.model.parameters != self._model.parameters
            error = self._scaling_error() if is_other_shape and not beyond else None
            trial = "Scaled from each other, the profile's own models were"
            beyond.insert(0, f"they are scaled by bytes and FLOPs from those of {known.name}")
        basis = f"extrapolated: {'; '.join(beyond)}" if beyond else "interpolated"
        note = f"No model ran. Step times on the {self._profile.device_name} are {basis}. "
        if error is None:
            note += "The error has not been measured."
        else:
            note += f"{trial} off by {format_percent(error)} on average."
            note += " Near full load, tail latencies err many times more."
        if self._model.experts and known.model.experts and known.random_weights:
            note += " Random weights chose the experts; trained ones may take more, and longer."
        return {
            "profile_digest": self._profile.digest,
            "basis": "extrapolated" if beyond else "interpolated",
            "step_error": error,
            "note": note,
        }

    def _scaling_error(self) -> float | None:
        """Each calibrated model of this kind is priced from the others, and from its own costs."""
        alike, errors = _alike(self._profile, self._model), list[float]()
        plan = replace(self._plan, max_batch=256, max_length=4096, step_tokens=4096)
        for left_out in alike if len(alike) > 1 else ():
            own, scaled = (
                Prices(self._profile.with_only(kept), left_out.model, plan)
                for kept in ([left_out], [each for each in alike if each is not left_out])
            )
            errors += (abs(scaled.step_ms(*s) / own.step_ms(*s) - 1) for s in TYPICAL_STEPS)
        return fmean(errors) if errors else None

    def _beyond_calibration(self) -> Iterator[str]:
        known, plan = self.calibration, self._plan
        if self._model.has_latent_attention and not known.model.has_latent_attention:
            yield "latent attention takes other kernels, whose prefill is slower"
        if self._model.state_bytes and not known.model.state_bytes:
            yield "recurrent layers take other kernels, whose prefill is slower"
        if self._links:
            yield self._links.assumption
        for what, size, measured in (
            ("requests of {:,} tokens", plan.max_length, known.max_length),
            ("steps of {:,} tokens", plan.max_step_tokens, known.costs.tokens[-1]),
            ("batches of {:,}", plan.max_batch, known.max_batch),
        ):
            if size > MARGIN * measured:
                yield f"the run allows {what.format(size)}, and the profile ends at {measured:,}"
        if known.costs.tokens[0] > 1:
            yield f"the profile has no step of under {known.costs.tokens[0]:,} tokens"

    def _scaled_curve_ms(self, tokens: int) -> float:
        """A small step takes its weights' bytes and each layer's latency. Large ones add FLOPs."""
        model, known, costs = self._model, self.calibration.model, self.calibration.costs
        measured = float(np.interp(tokens, costs.tokens, costs.curve))
        measured *= max(tokens / costs.tokens[-1], 1)
        if model == known:
            return measured
        small = MEMORY_BOUND_TOKENS[known.quantized_bits] if self._profile.is_gpu else 1
        before_flops = min(float(np.interp(small, costs.tokens, costs.curve)), measured)
        bytes_per_ms = self._profile.bandwidth_bytes_per_s / 1000
        reading = min(known.weight_bytes / bytes_per_ms, before_flops)
        price = reading * self._bytes_ratio + (before_flops - reading) * self._layers_ratio
        price += (measured - before_flops) * model.parameters / known.parameters
        if not known.experts:  # it has no term for them
            price += model.more_expert_bytes(tokens) / bytes_per_ms
        return price


def _alike(profile: Profile, model: ModelWork) -> list[Calibration]:
    """The native models that take the same matmul kernels. Bytes say little about other kernels."""
    return [
        each
        for each in profile.calibrations
        if each.model.is_native
        and ELEMENT_BYTES[each.model.dtype] == ELEMENT_BYTES[model.dtype]
        and each.model.quantized_bits == model.quantized_bits
    ]


def _nearest(profile: Profile, model: ModelWork) -> Calibration:
    def distance(calibration: Calibration) -> tuple[bool, bool, float]:
        known = calibration.model
        return (
            bool(known.experts) != bool(model.experts),
            len(known.attention) != len(model.attention),
            abs(math.log(known.weight_bytes / model.weight_bytes)),
        )

    if own := next((each for each in profile.calibrations if each.model == model), None):
        return own
    dtypes = [each.model.dtype for each in profile.calibrations]
    if ELEMENT_BYTES[model.dtype] not in map(ELEMENT_BYTES.get, dtypes):
        raise InputError(
            f"The profile of the {profile.device_name} has no model in {model.dtype}, which takes "
            f"other kernels. Set dtype to {dtypes[0]}."
        )
    if not model.is_native:
        raise InputError(
            "The Transformers backend cannot be priced from another model. Measure this one with "
            "`stepscope calibrate`."
        )
    if not (alike := _alike(profile, model)):
        kind = f"{model.quantized_bits}-bit" if model.quantized_bits else "unquantized"
        raise InputError(
            f"The profile of the {profile.device_name} has no native model with {kind} weights, "
            "and those take other kernels. Add one with `stepscope calibrate`."
        )
    return min(alike, key=distance)
