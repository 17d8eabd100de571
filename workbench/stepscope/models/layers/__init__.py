"""Each kind of layer: its spec, which needs no torch, and its forward pass."""
