"""Decoder architectures, their checkpoints and their forward pass."""
