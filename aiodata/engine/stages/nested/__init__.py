"""flat_map and interleave, which read a dataset for each element."""
