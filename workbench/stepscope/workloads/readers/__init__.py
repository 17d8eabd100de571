"""Workload files. A container (CSV, Parquet…) gives records, and a layout makes them requests."""
