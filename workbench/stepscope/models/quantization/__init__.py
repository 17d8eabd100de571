"""Quantized weights: what a config says of them, how published tensors are read, and rounding.

`formats` and `schemes` need no torch, so the page can predict a quantized model's bytes.
"""
