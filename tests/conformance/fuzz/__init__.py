"""Random short programs, each run on plain tensors, on stock and with us, to show that we are never worse than stock."""
