"""What the formats share: their contract, encoders, compression and text."""
