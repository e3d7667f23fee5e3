"""Graph to graph, one pass a file. `pipeline` gives their order."""
