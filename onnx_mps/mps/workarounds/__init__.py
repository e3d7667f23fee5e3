"""Ways around the limits and silent faults of torch's MPS backend: each in one place, with its upstream issue."""
