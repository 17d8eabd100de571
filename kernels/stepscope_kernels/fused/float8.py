"""Widening e4m3 for tensor cores, in integer operations: before sm_89, Triton has no such type."""

import triton
import triton.language as tl

from stepscope_kernels.fused.gpu import INTERPRETED


@triton.jit
def widen_byte(words: tl.tensor, BYTE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The first or second byte of each int16, as a 16-bit float that counts in `byte_unit`s."""
    SHIFT: tl.constexpr = 4 if DTYPE.is_bf16() else 7
    MASK: tl.constexpr = 0x8000 | 0x7F << SHIFT
    if INTERPRETED:
        signed = (words >> 8 * BYTE).to(tl.int8).to(tl.int32)
        bits = (signed << SHIFT & MASK).to(tl.int16)
    else:
        asm: tl.constexpr = _move_bytes(BYTE, SHIFT, MASK)
        bits = tl.inline_asm_elementwise(asm, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    return bits.to(DTYPE, bitcast=True)


@triton.constexpr_function
def byte_unit(dtype: tl.dtype) -> float:
    """Widening only moves bits, so the difference of the exponents' biases remains."""
    return float(2 ** (dtype.exponent_bias - 7))


@triton.constexpr_function
def _move_bytes(byte: int, shift: int, mask: int) -> str:
    """For two words at once. In a selector of `prmt`, n is byte n, and 8 + n is its sign."""
    spread = f"prmt.b32 $0, $1, 0, {0xA280 + 0x1111 * byte:#x};"
    return f"{spread} shl.b32 $0, $0, {shift}; and.b32 $0, $0, {mask * 0x10001:#x};"
