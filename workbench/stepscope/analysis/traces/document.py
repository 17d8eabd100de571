"""A trace's summary as `stepscope trace --json` prints it. Scripts rely on these names."""

from typing import Any

from stepscope.analysis.traces.headline import device_label, headline
from stepscope.analysis.traces.records import Step, TraceSummary


def trace_document(trace: TraceSummary) -> dict[str, Any]:
    return {
        "headline": headline(trace),
        "device": device_label(trace),
        "kernel_count": trace.kernel_count,
        "kernel_time_us": trace.kernel_time_us,
        "gpu_busy": trace.busy if trace.on_gpu else 0.0,
        "step_us": trace.step_us,
        "kinds_us": trace.kinds_us,
        "peak_memory_bytes": {curve.device: curve.peak_bytes for curve in trace.memory},
        "step_source": trace.step_source,
        "steps": [_step(step) for step in trace.steps],
        "kernels": trace.kernels,
        "operators": [
            {name: value for name, value in vars(row).items() if name != "shapes"}
            for row in trace.operators
        ],
    }


def _step(step: Step) -> dict[str, Any]:
    return {
        "step": step.number,
        "batch": step.batch,
        "step_us": step.wall_us,
        "launches": step.launches,
        "kernel_count": step.kernel_count,
        "kernel_time_us": step.kernel_time_us,
        "kinds_us": step.kinds_us,
        "host_parts_us": step.host_parts_us,
    }
