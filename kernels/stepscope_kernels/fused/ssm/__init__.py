"""State-space and other recurrent layers."""
