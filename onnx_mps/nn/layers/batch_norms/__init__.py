"""The BatchNorms that an exporter had folded away, and that `load` restores for training."""
