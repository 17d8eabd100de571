"""Executing a planned step on the device: forward pass, sampling and CUDA graphs."""
