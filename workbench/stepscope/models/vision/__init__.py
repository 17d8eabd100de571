"""Image files, their tokens in a prompt, and the vision tower."""
