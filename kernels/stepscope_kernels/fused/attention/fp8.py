"""Writing and reading the FP8 cache: e4m3 bytes, with a power of two as each vector's scale."""

import triton
import triton.language as tl

from stepscope_kernels import inputs
from stepscope_kernels.fused.float8 import byte_unit, widen_byte

E4M3_MAX = tl.constexpr(inputs.E4M3_MAX)
MIN_KV_SCALE = tl.constexpr(inputs.MIN_KV_SCALE)
UNIT = tl.constexpr(byte_unit(tl.float16))


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The least power of two that brings a vector's largest magnitude within e4m3's range."""
    bits = tl.maximum(largest, E4M3_MAX * MIN_KV_SCALE).to(tl.int32, bitcast=True)
    # E4M3_MAX is 1.75 * 2**8, and a mantissa above 1.75 carries into the exponent.
    return ((bits + 0x1FFFFF >> 23) - 8 << 23).to(tl.float32, bitcast=True)


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """float32 within e4m3's range, rounded to the nearest, and at a tie to the even."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # The last place of 2**14 is e4m3's least subnormal, so the addition does the rounding.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def load_codes(
    starts: tl.tensor, held: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns of the rows at `starts`, in float16 UNITs, without scales.

    Two bytes are loaded as one number, since tensor cores cannot transpose single bytes.
    """
    pairs = tl.arange(0, COLUMNS // 2)[None, :]
    words = tl.load(starts.to(tl.pointer_type(tl.int16)) + pairs, (pairs < WIDTH // 2) & held, 0)
    return widen_byte(words, 0, tl.float16), widen_byte(words, 1, tl.float16)


@triton.jit
def split_queries(parts: tl.tuple) -> tuple[tl.tuple, tl.tensor]:
    """Each part's even and odd columns within float16's range, and the factor for the scores."""
    largest = tl.zeros((parts[0].shape[0], 1), tl.float32)
    for index in tl.static_range(len(parts)):
        largest = tl.maximum(largest, tl.max(tl.abs(parts[index]), 1, keep_dims=True))
    scale, halves = scale_for(largest), ()
    for index in tl.static_range(len(parts)):
        part = parts[index] * (1 / scale)
        if parts[0].dtype != tl.float32:
            part = part.to(tl.float16)
        halves += tl.split(part.reshape(part.shape[0], part.shape[1] // 2, 2))
    return halves, scale * UNIT


@triton.jit
def log_and_inverse(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The base-2 logarithms and the inverses of powers of two, from their bits."""
    bits = scales.to(tl.int32, bitcast=True)
    return ((bits >> 23) - 127).to(tl.float32), ((254 << 23) - bits).to(tl.float32, bitcast=True)
