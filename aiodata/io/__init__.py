"""Storage, and the readers and writers built on it."""
