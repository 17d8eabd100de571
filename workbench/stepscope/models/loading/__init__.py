"""From a model name to weights: the hub, checkpoints and their tensors."""
