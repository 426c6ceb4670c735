"""Ray actors as the workers of a map. Ray is imported on first use."""
