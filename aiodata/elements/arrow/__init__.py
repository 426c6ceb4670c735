"""Arrow arrays to values and back. These modules import pyarrow, so import them on first use."""
