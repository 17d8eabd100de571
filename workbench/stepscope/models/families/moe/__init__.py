"""Families with attention and a mixture of experts (MoE)."""
