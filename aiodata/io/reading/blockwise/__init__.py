"""Reading files by blocks: block_shuffle and the BLOCK policy."""
