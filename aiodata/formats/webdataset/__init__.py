"""WebDataset archives."""
