"""Tensor, pipeline and expert parallelism. Rank 0 runs the engine and commands the others."""
