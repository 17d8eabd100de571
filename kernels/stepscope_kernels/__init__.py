"""The operations of a forward pass, in Triton and as torch references."""
