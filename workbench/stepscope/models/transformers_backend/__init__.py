"""The Transformers backend: transformers' own model classes, with our attention and cache."""
