"""Matmuls: a GEMV, a skinny matmul, and the fused projections that choose between them."""
