"""What a run would ask for, and whether it would fit. No torch, no weights."""
