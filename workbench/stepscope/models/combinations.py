"""The settings that a model rules out, refused before anything is downloaded. No torch."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models.architecture import ModelShape
from stepscope.models.parts import ExpertsPart, MlpPart
from stepscope.models.share import Share
from stepscope.models.tokenizer import ModelTokenizer
from stepscope.setting_groups import MOST_RANKS


def refuse_combinations(config: RunConfig, shape: ModelShape) -> None:
    model = f"{config.model} ({shape.family})"
    if config.image and not shape.sees_images:
        raise InputError(f"{model} takes no images. Drop image, or use a LLaVA or Qwen2.5-VL.")
    for name in ("speculate", "prefix_cache") if shape.states else ():
        if getattr(config, name):
            raise InputError(
                f"{name} needs a cache that can be cut back to an earlier token, and {model} "
                f"keeps a recurrent state, which cannot. Drop {name}."
            )
    if config.kv_memory and not shape.attention():
        raise InputError(f"{model} has no KV cache for kv_memory to size. Use max_batch.")
    if config.ranks > 1 and (obstacle := why_unsplittable(shape)):
        raise InputError(f"tp, pp and ep cannot split {model}: {obstacle}. Leave them at 1.")
    for name, (counted, whole) in _divided(shape).items():
        if whole % (size := getattr(config, name)):
            sizes = ", ".join(map(str, _divisors(whole)))
            raise InputError(f"{name} {size} does not divide {counted}. Sizes that work: {sizes}.")


class Described(NamedTuple):
    model: str
    shape: ModelShape
    tokenizer: ModelTokenizer | None


def refuse_draft_model(draft: Described, target: Described) -> None:
    """Token ids must mean the same to both. A series may pad its tables to different sizes."""
    if draft.shape.states:
        raise InputError(
            f"The draft model {draft.model} keeps a recurrent state, from which a rejected draft "
            "cannot be taken back. Use a model with attention alone."
        )
    sizes = draft.shape.vocab_size, target.shape.vocab_size
    if draft.tokenizer and target.tokenizer:
        own, other = draft.tokenizer.backend_tokenizer, target.tokenizer.backend_tokenizer
        fits, cause = own.get_vocab() == other.get_vocab(), "its vocabulary is another"
    else:
        fits, cause = sizes[0] == sizes[1], f"its vocab_size is {sizes[0]:,}, not {sizes[1]:,}"
    if not fits:
        raise InputError(
            f"The draft model {draft.model} does not fit {target.model}: {cause}. "
            "Use a smaller model with the same tokenizer."
        )


def refuse_missing_cards(ranks: int, cards: int) -> None:
    """`cards` are counted from the run's device on."""
    if ranks > cards:
        raise InputError(
            f"tp, pp and ep make {ranks} ranks, and this machine has {cards} GPU(s) for them. Use "
            f"sizes whose product is {cards} or less, or the device torchrun for more machines."
        )


def why_unsplittable(shape: ModelShape) -> str | None:
    if shape.states:
        return "it keeps a recurrent state"
    if shape.sees_images:
        return "it takes images"
    return "it runs on transformers' own class" if shape.borrowed else None


def splits(shape: ModelShape) -> Iterator[Share]:
    """Every split that works, as its rank 0. Fewest ranks first, then shortest pipeline."""
    divided = {} if why_unsplittable(shape) else _divided(shape)
    tps, pps, eps = (_divisors(divided.get(name, ("", 1))[1]) for name in ("tp", "pp", "ep"))
    shares = [Share(tp, pp, ep) for tp in tps for pp in pps for ep in eps]
    shares.sort(key=lambda share: (share.ranks, share.pp, share.ep))
    return (share for share in shares if share.ranks <= MOST_RANKS)


def _divided(shape: ModelShape) -> dict[str, tuple[str, int]]:
    """For each setting: what it divides, in words, and the number that it must divide."""
    if not (attention := shape.attention()):
        return {}
    heads, kv_heads, layers = attention[0].heads, attention[0].kv_heads, len(shape.layers)
    widths = {part.width for part in shape.parts() if isinstance(part, MlpPart | ExpertsPart)}
    experts = shape.experts[0].experts if shape.experts else 0
    return {
        "tp": (
            f"the model's {heads} heads, {kv_heads} KV heads and MLP of {max(widths, default=0):,}",
            gcd(heads, kv_heads, *widths),
        ),
        "pp": (f"the model's {layers} layers", layers),
        "ep": (
            f"the model's {experts} experts" if experts else "a model without experts",
            experts or 1,
        ),
    }


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, MOST_RANKS) + 1) if number % size == 0]
