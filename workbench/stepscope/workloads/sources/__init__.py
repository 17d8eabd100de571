"""Where requests come from: built-in and synthetic workloads, uploads and past runs."""
