"""Memory at a step: weights, the paged KV cache and recurrent state."""
