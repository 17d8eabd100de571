"""The FP8 cache's e4m3 bytes, in integer operations: before sm_89, Triton has no such type."""

import triton
import triton.language as tl

from stepscope_kernels import inputs

E4M3_MAX = tl.constexpr(inputs.E4M3_MAX)
MIN_KV_SCALE = tl.constexpr(inputs.MIN_KV_SCALE)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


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
def decode(codes: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Exact, in the scale's dtype. The bits move into a 16-bit float; a factor mends the bias."""
    if scale.dtype == tl.bfloat16:
        numbers = _widen(codes, 4, 0x87F0).to(tl.bfloat16, bitcast=True) * 2.0 ** (127 - 7)
    else:
        numbers = _widen(codes, 7, 0xBF80).to(tl.float16, bitcast=True) * 2.0 ** (15 - 7)
    return numbers * scale


@triton.jit
def _widen(codes: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    """Each byte, extended by its sign to 16 bits, shifted and masked."""
    if INTERPRETED:
        wide = (codes.to(tl.int8, bitcast=True).to(tl.int32) << SHIFT & MASK).to(tl.uint16)
    else:
        # Marked impure, it stays in the layout of the load. Triton would move it to the matmul's,
        # where values are read from shared memory a byte at a time.
        wide = tl.inline_asm_elementwise(
            _widen_four(SHIFT, MASK), "=r,=r,r", [codes], tl.uint16, is_pure=False, pack=4
        )
    return wide


@triton.constexpr_function
def _widen_four(shift: int, mask: int) -> str:
    """In a selector of `prmt`, n is byte n, and 8 + n is its sign."""
    return f"""{{
        .reg .b32 low, high;
        prmt.b32 low, $2, 0, 0x9180;
        prmt.b32 high, $2, 0, 0xB3A2;
        shl.b32 low, low, {shift};
        shl.b32 high, high, {shift};
        and.b32 $0, low, {mask * 0x10001:#x};
        and.b32 $1, high, {mask * 0x10001:#x};
    }}"""
