"""Tools around a model: parity, inspection, timing, the selftest and the command line."""
