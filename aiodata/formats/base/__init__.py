"""What the formats share: blocks, decompression and text."""
