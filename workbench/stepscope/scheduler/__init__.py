"""Continuous batching over a paged KV cache, in plain Python. No torch."""
