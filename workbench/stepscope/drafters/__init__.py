"""Ways to guess the next tokens, for the engine's one verifier."""
