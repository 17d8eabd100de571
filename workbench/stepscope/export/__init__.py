"""Runs as they leave Stepscope: tables, saved runs, HTML reports, Weights & Biases."""
