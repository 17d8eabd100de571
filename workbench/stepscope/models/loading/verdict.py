"""Whether a run would accept a model, for a process that must not load torch."""

import pickle
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import cast

from stepscope.config.groups import ModelSettings
from stepscope.errors import InputError
from stepscope.models.loading import hub
from stepscope.models.loading.configs import known_model_config
from stepscope.models.model_config import ModelConfig
from stepscope_storage.run_file.rows import Backend

INSPECTOR = "stepscope.models.loading.inspector"
MAX_INSPECTION_S = 300
# Each click on the page asks anew, and must wait for the inspection that is under way.
_INSPECTING = threading.Lock()


@dataclass(frozen=True)
class Verdict:
    model_config: ModelConfig | None
    """None for a refused model, unless it only lacks its weights."""
    problem: str | None = None
    """Why a run would refuse the model, and the remedy."""

    @property
    def backend(self) -> Backend | None:
        if self.problem or self.model_config is None:
            return None
        return "transformers" if self.model_config.transformers_backend else "native"


def inspect_model(settings: ModelSettings, download: bool = False) -> Verdict | None:
    """None if the model's config is not on this machine. A first look at a folder takes seconds."""
    verdict = _as_published(settings, download)
    if verdict is None or verdict.model_config is None:
        return verdict
    try:
        return replace(verdict, model_config=verdict.model_config.quantized(settings))
    except InputError as error:
        return Verdict(None, str(error))


def _as_published(settings: ModelSettings, download: bool) -> Verdict | None:
    if model_config := known_model_config(settings):
        return Verdict(model_config)
    model = settings.model
    folder = hub.fetch_description(model) if download else hub.local_folder(model)
    if folder is None:
        return None
    stats = ((file.name, file.stat()) for file in folder.glob("*.*") if file.is_file())
    stamps = frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)
    try:
        with _INSPECTING:
            return _inspect(model, folder, settings.random_weights, stamps)
    except subprocess.SubprocessError:
        return Verdict(
            None, f"Checking {model} stopped early, perhaps for lack of memory. Free some."
        )


@lru_cache(maxsize=64)
def _inspect(model: str, folder: Path, random_weights: bool, stamps: Hashable) -> Verdict:
    arguments = model, folder, random_weights
    if "torch" in sys.modules:  # the command line has it, and need not wait for it twice
        return cast(Verdict, pkgutil.resolve_name(f"{INSPECTOR}:inspect_folder")(*arguments))
    command = [sys.executable, "-P", "-m", INSPECTOR]
    answer = subprocess.check_output(
        command, input=pickle.dumps(arguments), timeout=MAX_INSPECTION_S
    )
    return cast(Verdict, pickle.loads(answer))
