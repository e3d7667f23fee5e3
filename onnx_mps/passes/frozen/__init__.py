"""Rewrites that change the weights themselves, and so need `trainable=False`."""
