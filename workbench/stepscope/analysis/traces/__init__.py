"""torch.profiler traces: read once, summarised by step, and compared."""
