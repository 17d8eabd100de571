"""The settings that each built-in workload brings. Any that the user gives comes first."""

from collections.abc import Mapping
from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "mixed-lengths": {"kv_tokens": 2048, "max_length": 1024, "clip": True},
    "shared-prefix": {"prefix_cache": True, "concurrency": 2, "clip": True},
    "cache-pressure": {"kv_tokens": 512, "clip": True},
    "long-prompt": {"concurrency": 3, "step_tokens": 512, "clip": True},
    "copy-and-answer": {"limit": 8, "clip": True},
}


def with_builtin_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, on top of the preset of the built-in workload that it names, if any."""
    settings = dict(PRESETS.get(str(given.get("workload")), {}))
    if given.get("kv_memory") or given.get("kv_tokens"):
        settings.pop("kv_tokens", None)
        settings.pop("max_length", None)
    if given.get("cache", "dynamic") != "dynamic":
        settings.pop("prefix_cache", None)
    return {**settings, **given}
