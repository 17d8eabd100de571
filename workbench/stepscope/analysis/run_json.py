"""A run's JSON, as `stepscope runs --json` lists it and as `RunDocument` begins.

It loads no pandas and validates nothing, so that ten thousand runs list quickly.
"""

from datetime import UTC, datetime
from typing import Any

from stepscope.analysis.comparison.settings import SETTING_DEFAULTS
from stepscope.analysis.results import Summary
from stepscope_storage.catalog.records import RunInfo

_SUMMARY_DEFAULTS = vars(Summary())


def run_json(run: RunInfo, summary: dict[str, Any]) -> dict[str, Any]:
    """Settings and results that an older run lacks get their defaults."""
    return {
        "id": run.id,
        "kind": run.kind,
        "status": run.status,
        "error": run.error,
        "name": run.name,
        "notes": run.notes,
        "tags": run.tags,
        "created_at": datetime.fromtimestamp(run.created_at, UTC),
        "config": SETTING_DEFAULTS | run.config | {"name": run.name, "tag": run.tags},
        "environment": run.environment,
        "setup": run.setup and vars(run.setup),
        "summary": _SUMMARY_DEFAULTS | summary,
    }
