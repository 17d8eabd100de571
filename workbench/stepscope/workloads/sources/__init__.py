"""Datasets: built-in and synthetic workloads, uploaded files, and the records of past runs."""
