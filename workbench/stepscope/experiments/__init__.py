"""A grid of settings, run with warm-up and interleaved repeats."""
