"""How a server samples for a request that gives no temperature."""

from typing import Any

from stepscope.config import RunConfig
from stepscope.config.requests.output import SamplingSettings
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.configs import read_config

GENERATION_CONFIG = "generation_config.json"
OPENAI_TEMPERATURE = 1.0
FROM_THE_MODEL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def default_sampling(config: RunConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """The server's temperature alone; or else what the model recommends, under the server's own."""
    if config.temperature is not None:
        return {"temperature": config.temperature}
    folder = checkpoint.folder
    has_file = folder and (folder / GENERATION_CONFIG).exists()
    given = read_config(folder, GENERATION_CONFIG) if folder and has_file else {}
    recommended = {
        name: given[name] for name in FROM_THE_MODEL if given.get(name) not in (None, -1)
    }
    if given.get("do_sample") is False:
        recommended["temperature"] = 0.0
    own = config.output.model_dump(include=set(FROM_THE_MODEL), exclude_defaults=True)
    try:
        settings = SamplingSettings.parse({"temperature": OPENAI_TEMPERATURE} | recommended | own)
    except InputError as error:
        raise InputError(
            f"In the model's {GENERATION_CONFIG}, {error} Mend it, or give a temperature."
        ) from None
    return settings.model_dump(exclude_unset=True)
