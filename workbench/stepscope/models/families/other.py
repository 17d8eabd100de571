"""A first look at any other decoder. A worker learns the exact shape from transformers' class."""

from stepscope.errors import InputError
from stepscope.models.architecture import ModelShape
from stepscope.models.families import llama
from stepscope.models.families.stated import Stated

OLDER_NAMES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
    "intermediate_size": ("n_inner", "ffn_dim"),
}


class Unestimated(InputError):
    """The plain config says too little. transformers may well know the rest."""


def describe(config: Stated) -> ModelShape:
    text = config.section("text_config") or config
    renamed = {new: text[old] for new, olds in OLDER_NAMES.items() for old in olds if text.get(old)}
    try:
        return _estimate(config.family, Stated(renamed | text))
    except InputError as error:
        raise Unestimated(error) from None


def _estimate(family: str, config: Stated) -> ModelShape:
    hidden, vocab_size = config.size("hidden_size"), config.size("vocab_size")
    layers = tuple((llama.attention(config, layer),) for layer in config.layers)
    (first,), tied = layers[0], config.flag("tie_word_embeddings", True)
    attention = 2 * (first.heads + first.kv_heads) * first.head_size
    gated = "rms_norm_eps" in config  # the two came into fashion together
    mlp = (3 if gated else 2) * config.size("intermediate_size", 4 * hidden)
    rows = len(layers) * (attention + mlp) + (1 if tied else 2) * vocab_size
    return ModelShape(
        family,
        vocab_size,
        config.max_positions,
        hidden,
        layers,
        tied,
        borrowed=True,
        borrowed_parameters=rows * hidden,
    )
