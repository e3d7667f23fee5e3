"""The modules that users hold: the model, its blocks and layers, and how they are called, shown and stored."""
