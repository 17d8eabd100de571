"""Which of a checkpoint's tensors may go unread. Any other would change the model's output."""

import re
from collections.abc import Iterable

from transformers import PreTrainedConfig

from stepscope.errors import InputError

# Older checkpoints store these, which follow from the config, and some not as floats.
BUFFERS = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias)"
)
# Heads for speculation: Medusa-2's, which the drafter reads, and multi-token prediction (MTP).
DRAFT_HEADS = re.compile(r"medusa_head\..*|(model\.)?mtp[._].*")
TOWERS = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|vqmodel|multi_modal_projector|image_newline)"
    r"\b.*"
)


def refuse_leftovers(model: str, config: PreTrainedConfig, names: Iterable[str]) -> None:
    for name in sorted(names):
        if BUFFERS.fullmatch(name) or DRAFT_HEADS.fullmatch(name) or _in_mtp_layer(name, config):
            continue
        if hasattr(config, "auto_map"):
            raise InputError(
                f"{model} has the tensor {name}, which only its own code knows how to use. "
                "Stepscope runs no code from a checkpoint: choose another model."
            )
        raise InputError(
            f"{model} has a tensor {name}, which Stepscope does not implement. "
            "Use a checkpoint without it."
        )


def outside_towers(names: Iterable[str]) -> set[str]:
    return {name for name in names if not TOWERS.fullmatch(name)}


def _in_mtp_layer(name: str, config: PreTrainedConfig) -> bool:
    """GLM and DeepSeek number their MTP layers on from the last ordinary one."""
    text = config.get_text_config()
    count = getattr(text, "num_nextn_predict_layers", None) or 0
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    return layer is not None and 0 <= int(layer[1]) - text.num_hidden_layers < count
