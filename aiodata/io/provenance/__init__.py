"""What a cache or a finished job was made from, and whether that is still the same."""
