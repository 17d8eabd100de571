"""Short labels for kernels, whose C++ names run to a thousand characters."""

import re
from functools import cache

# What a generic kernel really does is among its template arguments.
GENERIC_KERNEL = re.compile(r"elementwise|^reduce(?=_kernel$)")
OPERATION = re.compile(
    r"CUDAFunctor\w*?_(\w+)|\b(?!gpu_|A?B?Unary|Binary)(\w+?)(?:_kernel|_cuda|_?[Ff]unctor|Ops\b)"
)
WRAPPER = re.compile(
    r"(?:cutlass::(?:Kernel2?|device_kernel)<|ck_tile::kentry<(?:\d+, )*)(.*)", re.S
)
# ROCm leaves a name mangled if it has a bfloat16 argument.
MANGLED = re.compile(r"_ZN7ck_tile6kentry.*?NS_(?=\d)|_ZN?L?(?=\d)")
MANGLED_LENGTH = re.compile(r"\d{1,4}")
TENSILE_MATMUL = re.compile(r"Cijk_\w*?_MT(\d+x\d+)x")
CUBLAS_MATMUL = re.compile(r"nvjet_\w*?_?(\d+x\d+)_")
NUMBER_FORMAT = re.compile(r"\b(BFloat16|Half|float|double|long|bool)\b")
FORMAT_NAMES = {"BFloat16": "bf16", "Half": "fp16", "float": "fp32", "double": "fp64"}


@cache
def kernel_label(name: str) -> str:
    """`void at::native::elementwise_kernel<4, MulFunctor<float>>(…)` is `elementwise mul, fp32`."""
    if matmul := CUBLAS_MATMUL.match(name):
        return f"cuBLAS matmul, {matmul[1]} tiles" + ", split K" * ("_splitK_" in name)
    if matmul := TENSILE_MATMUL.search(name):
        return f"Tensile matmul, {matmul[1]} tiles"
    if mangled := MANGLED.match(name):
        return _innermost_name(name[mangled.end() :]) or name
    signature = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    if wrapped := WRAPPER.match(signature):
        signature = wrapped[1]
    function, *arguments = re.split(r"[<>(]", signature, maxsplit=1)
    function = function.rpartition("::")[2].strip()
    generic = GENERIC_KERNEL.search(function)
    operation = OPERATION.search("".join(arguments))
    if not (generic and operation):
        return function or name
    label = f"{generic[0]} {(operation[1] or operation[2]).lower()}"
    if number_format := NUMBER_FORMAT.search(arguments[0]):
        label += f", {FORMAT_NAMES.get(number_format[1], number_format[1])}"
    return label


def _innermost_name(mangled: str) -> str:
    """`5aiter7rmsnormIfE` is `aiter::rmsnorm<float>`: each name follows its length."""
    name = ""
    while length := MANGLED_LENGTH.match(mangled):
        end = length.end() + int(length[0])
        name, mangled = mangled[length.end() : end], mangled[end:]
    return name
