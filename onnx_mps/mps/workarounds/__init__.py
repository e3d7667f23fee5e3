"""Ways around the limits and silent faults of torch's MPS backend. `faults.py` lists them, with their versions."""
