"""Metrics and explanations derived from recorded facts, for the pages and the command line."""
