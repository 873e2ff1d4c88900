"""Random short programs, each run on plain tensors, on stock and with us."""
