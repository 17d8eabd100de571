"""Mirroring a run's steps to Weights & Biases."""
