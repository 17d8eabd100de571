"""Experiments: a grid of settings, run with warm-up and interleaved repeats."""
