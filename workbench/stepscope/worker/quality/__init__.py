"""Measuring quality: one run's answers are fed to two set-ups, and their logits compared."""
