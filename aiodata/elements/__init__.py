"""The structure of an element, and stacking elements into batches."""
