"""Plans for `from_local`, `to_local` and `redistribute`."""
