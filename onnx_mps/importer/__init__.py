"""From a path, bytes or a ModelProto to a graph. Weights stay in the file until their layers are built."""
