"""Follows axes through a graph: which sizes an exporter baked in, and how to open a fixed batch."""
