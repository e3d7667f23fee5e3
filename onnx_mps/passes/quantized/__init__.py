"""Passes for quantised files: finding their layers, and making the rest differentiable and quick."""
