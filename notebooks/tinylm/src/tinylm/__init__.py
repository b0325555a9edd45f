"""A tiny language model that learns to count."""
