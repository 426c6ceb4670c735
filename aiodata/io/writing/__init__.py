"""Writing a dataset to files."""
