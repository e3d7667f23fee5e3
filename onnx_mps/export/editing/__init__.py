"""Saves a loaded model by editing the graph that it kept of its file."""
