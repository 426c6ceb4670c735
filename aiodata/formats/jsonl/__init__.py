"""JSON Lines, and files that are one JSON array."""
