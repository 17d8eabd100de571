"""Workloads: a run's requests, read or generated, then tokenized and sent on time."""
