"""Training Medusa heads by self-distillation, on a model's own outputs."""
