"""The Traces page, for torch.profiler traces."""
