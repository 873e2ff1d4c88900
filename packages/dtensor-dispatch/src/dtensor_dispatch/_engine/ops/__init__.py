"""Plans for ops, from torch's sharding propagator."""
