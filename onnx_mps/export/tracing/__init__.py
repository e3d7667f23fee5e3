"""Saves a user's own modules through PyTorch's exporter."""
