"""How long requests took, and what they waited for."""
