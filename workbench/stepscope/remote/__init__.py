"""The client that sends a workload to an OpenAI-compatible server, and times its answers."""
