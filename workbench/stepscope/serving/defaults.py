"""How a server samples for a request that gives no temperature."""

from typing import Any

from stepscope.config import RunConfig
from stepscope.config.groups import MODEL_DEFAULTS
from stepscope.config.requests.output import SamplingSettings
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.configs import read_config

GENERATION_CONFIG = "generation_config.json"
OPENAI_TEMPERATURE = 1.0


def default_sampling(config: RunConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """The server's temperature alone; or else what the model recommends, under the server's own."""
    if not config.model_defaults:
        return {"temperature": config.temperature}
    folder = checkpoint.folder
    has_file = folder and (folder / GENERATION_CONFIG).exists()
    given = read_config(folder, GENERATION_CONFIG) if folder and has_file else {}
    recommended = {
        name: given[name] for name in MODEL_DEFAULTS if given.get(name) not in (None, -1)
    }
    if given.get("do_sample") is False:
        recommended["temperature"] = 0.0
    own = {
        name: getattr(config, name) for name in MODEL_DEFAULTS if name not in config.model_defaults
    }
    try:
        settings = SamplingSettings.parse({"temperature": OPENAI_TEMPERATURE} | recommended | own)
    except InputError as error:
        raise InputError(
            f"In the model's {GENERATION_CONFIG}, {error} Mend it, or give a temperature."
        ) from None
    return settings.model_dump(exclude_unset=True)
