"""Writes a finished graph to disk."""
