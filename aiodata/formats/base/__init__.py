"""What the formats share: blocks, encoders, compression and text."""
