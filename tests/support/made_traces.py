"""Small GPU traces in torch.profiler's layout, and sums taken straight from a trace's JSON."""

import gzip
import json
from collections import Counter
from itertools import count

HOST = {"pid": 993, "tid": 993}
GPU_NAME = "Test GPU"
# Real clocks are this far along, where a float barely holds a nanosecond.
EPOCH_NS = 7_336_792_089_207_629
MULTIPLY = (
    "void at::native::vectorized_elementwise_kernel<8, at::native::BinaryFunctor<c10::BFloat16, "
    "c10::BFloat16, c10::BFloat16, at::native::binary_internal::MulFunctor<float> >, "
    "std::array<char*, 3ul> >(int, std::array<char*, 3ul>)"
)


def clock_us(time):
    return (EPOCH_NS + round(time * 1000)) / 1000


class MadeTrace:
    """Times are microseconds from the trace's start."""

    def __init__(self, gpu_name=GPU_NAME):
        self.events = []
        self._gpu_name = gpu_name
        self._ids = count(1)

    def add(self, category, name, start, duration, where=HOST, **args):
        time = {"ts": clock_us(start), "dur": duration}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, **where, **time, "args": args}
        )

    def range(self, name, start, duration):
        self.add("user_annotation", name, start, duration, **{"External id": next(self._ids)})

    def operator(self, name, start, duration, shapes=(), where=HOST):
        """Returns what links a launch to it."""
        link = {"External id": next(self._ids)}
        self.add("cpu_op", name, start, duration, where, **link, **{"Input Dims": [*shapes, []]})
        return link

    def launch(self, call, start, kernels, operator=None, category="kernel", gpu=0, stream=7):
        """`kernels` are (name, start, duration)."""
        link = {"correlation": next(self._ids), **(operator or {})}
        self.add(
            "cuda_runtime" if call.startswith(("cuda", "hip")) else "cuda_driver",
            call,
            start,
            2,
            **link,
        )
        for kernel in kernels:
            self.add(category, *kernel, where={"pid": gpu, "tid": stream}, **link)

    def memory(self, time, allocated):
        args = {"Total Allocated": allocated, "Total Reserved": 2**30}
        args |= {"Device Type": 1, "Device Id": 0}
        instant = {"ph": "i", "s": "t", "name": "[memory]", "ts": clock_us(time)}
        self.events.append({**instant, **HOST, "args": args})

    def json(self):
        names = [
            {"ph": "M", "name": "process_name", "ts": clock_us(0), "pid": pid, "tid": 0}
            | {"args": {"name": "python"}}
            for pid in (0, HOST["pid"])
        ]
        names.append({**names[0], "name": "thread_name", "tid": 7, "args": {"name": "stream 7"}})
        gpus = [{"id": 0, "name": self._gpu_name}]
        return json.dumps({"deviceProperties": gpus, "traceEvents": self.events + names}).encode()

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(self.json()) if path.suffix == ".gz" else self.json())
        return path


def engine_trace(steps=range(10, 13), attention_us=300, sampler="sample_tokens", early_us=0):
    """As Stepscope's on a GPU: a graph, then a Triton sampler, with the host one step ahead.

    The GPU starts 50 µs in, and from then on never rests. Each kernel starts `early_us`
    before the one ahead of it ends.
    """
    trace, gpu_time, host_time, done = MadeTrace(), 50, 0, {}
    for step in steps:
        kernels, gpu_start = [], gpu_time
        for kernel in [("qkv_matvec", 400), ("decode_attention", attention_us), (sampler, step)]:
            kernels.append((kernel[0], gpu_time - early_us, kernel[1] + early_us))
            gpu_time += kernel[1]
        done[step] = gpu_time
        trace.range(f"step {step}", host_time, 100)
        trace.range("schedule", host_time + 1, 20)
        trace.range("forward", host_time + 25, 40)
        trace.operator("aten::view", host_time + 26, 3)
        trace.launch("cudaGraphLaunch", host_time + 30, kernels[:2])
        trace.range("sample", host_time + 70, 20)
        trace.launch("cuLaunchKernelEx", host_time + 75, kernels[2:])
        trace.memory(host_time + 80, 2**20 * step)
        mirror = (f"step {step}", gpu_start, gpu_time - gpu_start)
        trace.add("gpu_user_annotation", *mirror, where={"pid": 0, "tid": 7})
        host_time += 101
        for ready in [step - 1] * (step > steps[0]) + [step] * (step == steps[-1]):
            trace.range(f"collect {ready}", host_time, done[ready] - host_time)
            host_time = done[ready] + 1
    return trace


def eager_trace(step_label="ProfilerStep#{}", generates=False):
    """Three steps of 1,000 µs, each with 60 µs on the GPU."""
    trace = MadeTrace()
    for step in range(3):
        at = 1000 * step
        if step_label:
            trace.range(step_label.format(step + 2), at, 1000)
        trace.operator("aten::embedding", at, 50)
        trace.operator("aten::linear", at + 100, 300)
        mm = trace.operator("aten::mm", at + 150, 200, shapes=[[1 + step % 2, 64], [64, 64]])
        trace.launch("cudaMemsetAsync", at + 160, [("Memset", at + 165, 1)], mm, "gpu_memset")
        trace.launch("cuLaunchKernelEx", at + 170, [("unheard_of", at + 180, 40.001)], mm)
        mul = trace.operator("aten::mul", at + 500, 100)
        trace.launch("cudaLaunchKernel", at + 510, [(MULTIPLY, at + 520, 18.999)], mul)
        trace.operator("aten::argmax" if generates else "aten::view", at + 900, 100)
    return trace


def server_trace(*labels):
    """As vLLM's or SGLang's: steps 1,000 µs apart, each sampling after its labelled range."""
    trace = MadeTrace()
    for step, label in enumerate(labels):
        at = 1000 * step
        trace.range(label, at, 200)
        trace.launch("cudaGraphLaunch", at + 90, [("gemm", at + 100, 800)])
        trace.operator("aten::argmax", at + 300, 50)
        trace.launch("cudaLaunchKernel", at + 310, [(f"pick_{step}", at + 900, 100)])
    return trace


def raw_events(path, category):
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return [event for event in json.load(file)["traceEvents"] if event.get("cat") == category]


def time_by_name(events):
    times = Counter()
    for event in events:
        times[event["name"]] += event["dur"]
    return dict(times)


def raw_kernels_of_step(path, number):
    (step,) = [e for e in raw_events(path, "user_annotation") if e["name"] == f"step {number}"]
    launches = {
        launch["args"]["correlation"]
        for launch in raw_events(path, "cuda_runtime") + raw_events(path, "cuda_driver")
        if step["ts"] <= launch["ts"] <= step["ts"] + step["dur"]
    }
    return [e for e in raw_events(path, "kernel") if e["args"]["correlation"] in launches]
