"""Latency, throughput and queueing: how long requests took, and what they waited for."""
