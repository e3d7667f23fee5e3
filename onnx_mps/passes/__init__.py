"""Rewrites of a graph. `pipeline` gives their order."""
