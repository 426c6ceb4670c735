"""The cache in memory, and what it shares with those on disk."""
