"""The leaves of the module tree."""
