"""Training Medusa heads from the page."""
