"""Matmuls, fused with the norm, activation or residual beside them."""
