"""The input files that a past run read, and that are not on this machine."""

import os

from stepscope.config import RunConfig
from stepscope.workloads.builtin import BUILTINS
from stepscope.workloads.synthetic import is_synthetic


def absent_files_note(config: RunConfig) -> str | None:
    """For someone about to repeat the run."""
    workload = config.workload
    is_file = workload and workload not in BUILTINS and not is_synthetic(workload)
    files = [*config.image, str(workload)] if is_file else config.image
    if absent := [path for path in files if not os.access(path, os.F_OK)]:
        return (
            f"This machine lacks {', '.join(absent)}. A run's record, saved or not, holds no image "
            "or workload files. Give your own copy instead."
        )
    return None
