"""Families with attention and an MLP in every layer. Gemma 4 may add experts."""
