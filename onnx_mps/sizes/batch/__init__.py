"""Opens the batch axis of a graph that was exported for one batch size. `opening.open_batch` is the pass."""
